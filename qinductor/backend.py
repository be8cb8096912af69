"""The entry point that ``torch.compile`` calls with each graph."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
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

        rewritten = passes.rewrite(gm, settings)
        context = rewritten.context
        for message in context.warnings or _why_nothing_is_quantized(context, gm):
            reporting.warn(message, strict=settings.strict)
        if not rewritten.inputs.packs and not context.fusions:
            compiled = _torch.compile_fx(gm, example_inputs, config_patches=config)
            _add_to_report(context, {})
            return compiled

        inputs = [example_inputs[position] for position in rewritten.inputs.kept]
        with _torch.detect_fake_mode(example_inputs):
            inputs += [
                torch.empty(part.shape, dtype=part.dtype, device=part.device) for part in rewritten.parts
            ]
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
    if context.layers:
        reasons = Counter(layer.reason for layer, _ in context.layers)
        listed = "; ".join(str(reason) for reason, _ in reasons.most_common())
        return [f"no layer of a graph was quantized ({listed}). `print(qinductor.report())` lists them."]
    # The code between two graph breaks often has no layer, and that says nothing about the model.
    if _torch.ends_in_graph_break(gm) or reporting.current().layers:
        return []
    return ["no layer of a graph was quantized: it has no linear layer."]


def _add_to_report(context: Context, choices: Mapping[int, lowerings.Choice]) -> None:
    report = reporting.current()
    graph = report.graphs
    report.graphs += 1
    report.fusions.update(context.fusions)
    report.kernels += [reporting.Kernel(c.op, c.shape, c.kernel, graph) for _, c in sorted(choices.items())]
    for layer, site in context.layers:
        kernel = choices[site].kernel if site in choices else None
        report.layers.append(replace(layer, kernel=kernel, graph=graph))


backend = Backend()
