"""The options that the user set and that changed nothing in a graph."""

from collections.abc import Iterator, Mapping

from qinductor.ops import registry
from qinductor.options import Options, matches
from qinductor.passes.context import Context
from qinductor.passes.quantize.exemptions import unmatched_globs
from qinductor.reporting import Kernel, Layer

_DEFAULTS = Options()


def idle_options(context: Context, kernels: Mapping[int, Kernel]) -> dict[str, list[str]]:
    """Each as the user would write it, with what the graph had that the option could not take."""
    options = context.options
    idle = {
        f"{name}={getattr(options, name)!r}": reasons
        for name, has_effect, reasons in _effects(context, kernels)
        if getattr(options, name) != getattr(_DEFAULTS, name) and not has_effect
    }
    models = [model for model in (context.call.model, *context.call.callers) if model is not None]
    for glob in unmatched_globs(options.own_skips, models):
        if not any(matches(glob, layer.name) for layer, _ in context.layers):
            idle[skip_label(glob)] = []
    return idle


def skip_label(glob: str) -> str:
    return f"{glob!r} in skip"


def describe(idle: Mapping[str, list[str]]) -> str:
    def why(label: str, reasons: list[str]) -> str:
        lacking = _LACKING.get(label.partition("=")[0], "it matches no layer")
        return f"{lacking} ({'; '.join(dict.fromkeys(reasons))})" if reasons else lacking

    return " ".join(f"{label} has no effect: {why(label, reasons)}." for label, reasons in idle.items())


_LACKING = {
    "scheme": "no layer is quantized in it",
    "rotate": "no float weight is quantized in a layout that rotates",
    "activations": "no layer is quantized by qinductor",
    "modulation": "no float modulation layer is quantized",
    "conv": "no convolution runs quantized",
    "fast_accum": "no layer multiplies FP8 codes",
    "attention": "no call of scaled_dot_product_attention is taken",
    "tile": "no GEMM runs on a template",
    "cuda_ops": "no op of qinductor's runs",
}


def _effects(context: Context, kernels: Mapping[int, Kernel]) -> Iterator[tuple[str, bool, list[str]]]:
    options, layers = context.options, [layer for layer, _ in context.layers]
    convolutions = [layer for layer in layers if layer.taps]
    # Where no template runs, a tile still turns the registered ops off.
    templates = any(not x.inlined for x in kernels.values()) or registry.of_users()
    gemms = any(site is not None and set(layer.taps) <= {1} for layer, site in context.layers)
    stored = [f"{layer.scheme} weights keep their layout" for layer in layers if layer.scheme]
    in_scheme = bool(context.parts) or any(layer.scheme == options.scheme for layer in layers)
    yield "scheme", in_scheme or options.scheme == "none", stored or _reasons(layers)
    yield "conv", any(x.scheme and not x.reason for x in convolutions), _reasons(convolutions)
    yield "attention", "attention" in context.heeded, context.exact_attention
    yield "tile", gemms and bool(templates), []
    yield "cuda_ops", bool(kernels), []
    for name in ("rotate", "activations", "modulation", "fast_accum"):
        yield name, name in context.heeded, []


def _reasons(layers: list[Layer]) -> list[str]:
    return [layer.reason for layer in layers if layer.reason]
