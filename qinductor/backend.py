"""The entry point that ``torch.compile`` calls with each graph."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from qinductor import _torch, lowerings, passes, reporting
from qinductor.options import Options
from qinductor.passes.context import Context
from qinductor.weights import store


class Backend:
    __name__ = "qinductor"

    def __init__(self) -> None:
        self._used_cuda_graphs = False

    def __call__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> Callable[..., Any]:
        _torch.call_on_reset(self)
        settings = Options.read({**({"mode": mode} if mode else {}), **(options or {})}, os.environ)
        config = dict(settings.inductor)
        self._used_cuda_graphs |= config.get("triton.cudagraphs", _torch.inductor_config.triton.cudagraphs)
        if settings.disable:
            return _torch.compile_fx(gm, example_inputs, config_patches=config)

        rewritten = passes.rewrite(gm, example_inputs, settings)
        context = rewritten.context
        for message in context.warnings or _why_nothing_is_quantized(context, gm):
            reporting.warn(message, strict=settings.strict)
        if not rewritten.inputs.packs and not context.fusions:
            compiled = _torch.compile_fx(gm, example_inputs, config_patches=config)
            _add_to_report(context, {})
            return compiled

        inputs = [example_inputs[position] for position in rewritten.inputs.kept]
        inputs += _torch.fakes_like(rewritten.parts)
        compiled, choices = lowerings.compile_graph(rewritten.gm, inputs, config, settings.pins)
        for choice in choices.values():
            if choice.fallback:
                reporting.warn(choice.fallback, strict=settings.strict)
        _add_to_report(context, choices)
        return rewritten.inputs.adapt(compiled, strict=settings.strict)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if self._used_cuda_graphs:
            _torch.reset_cuda_graphs()
            self._used_cuda_graphs = False
        store.clear()
        reporting.reset()


def _why_nothing_is_quantized(context: Context, gm: GraphModule) -> list[str]:
    if context.parts or context.options.scheme == "none":
        return []
    model, after_graph_break = _torch.compiled_call()
    if after_graph_break or _torch.ends_in_graph_break(gm):
        # This graph is a piece of the model, and the other pieces may well have layers to quantize.
        if model is None:
            hopeful = not context.layers or any(layer.scheme for layer in reporting.current().layers)
        else:
            hopeful = any(
                p.dim() == 2 and min(p.shape) >= context.options.min_features for p in model.parameters()
            )
        if hopeful:
            return []
        if model is not None:
            return [
                f"no layer was quantized (none is as wide as min_features={context.options.min_features})."
            ]
    reasons = (
        "; ".join(dict.fromkeys(str(layer.reason) for layer, _ in context.layers)) or "it has no linear layer"
    )
    return [f"no layer was quantized ({reasons}). See `print(qinductor.report())`."]


def _add_to_report(context: Context, choices: Mapping[int, lowerings.Choice]) -> None:
    report = reporting.current()
    graph = report.graphs
    report.graphs += 1
    if context.options.skip != Options.skip:
        for glob in context.options.skip:
            matched = any(
                replace(context.options, skip=(glob,)).skipped_by(x.name) for x, _ in context.layers
            )
            report.skips[glob] = report.skips.get(glob, False) or matched
    report.fusions.update(context.fusions)
    report.kernels += [reporting.Kernel(c.op, c.shape, c.kernel, graph) for _, c in sorted(choices.items())]
    for layer, site in context.layers:
        kernel = choices[site].kernel if site is not None and site in choices else None
        report.layers.append(replace(layer, kernel=kernel, graph=graph))


backend = Backend()
