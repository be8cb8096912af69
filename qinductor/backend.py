"""The entry point that ``torch.compile`` calls with each graph."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from qinductor import _torch, logs, lowerings, passes, reporting
from qinductor.autotune.selector import selector, why_no_cuda_ops
from qinductor.lowerings.choices import Chosen
from qinductor.options import Options
from qinductor.passes.diagnostics import audit, outcome
from qinductor.recompiles import Recompiles
from qinductor.spike import steps
from qinductor.weights import fetching, store, watch
from qinductor.weights.streams import after_waits


class Backend:
    __name__ = "qinductor"

    def __init__(self) -> None:
        self._used_cuda_graphs = False
        self._recompiles = Recompiles(self)

    def __reduce__(self) -> str:
        """A compiled model is pickled with its backend. A process has one."""
        return "backend"

    def __setstate__(self, state: Any) -> None:
        """Version 0.1.0 pickled the backend by value."""
        Backend.__init__(self)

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
        logs.configure(os.environ)
        settings = Options.read({**({"mode": mode} if mode else {}), **(options or {})}, os.environ)
        config = dict(settings.inductor)
        self._used_cuda_graphs |= _torch.setting("triton.cudagraphs", config)
        if settings.disable:
            return _torch.compile_fx(gm, example_inputs, config_patches=config)

        scheduled = steps.current() is not None
        rewritten = passes.rewrite(gm, example_inputs, settings, selector(settings), scheduled)
        if rewritten.context.has_self_attention:
            description = f"qinductor: called {'in' if scheduled else 'outside'} a step of a spike schedule"
            _torch.guard(lambda: (steps.current() is not None) == scheduled, description)
        for message in outcome.warnings_for(rewritten.context):
            reporting.warn(message, strict=settings.strict)
        if rewritten.has_fused_ops:
            local = rewritten.inputs.local(example_inputs)
            inputs = [local[position] for position in rewritten.inputs.kept]
            compiled, chosen = _compile(rewritten, inputs, settings)
            rewritten.context.notes += why_no_cuda_ops(settings, inputs, rewritten.gm.graph)
        else:
            compiled = _torch.compile_fx(gm, example_inputs, config_patches=_torch.REPEATABLE | config)
            chosen = Chosen()
        for message in chosen.fallbacks:
            reporting.warn(message, strict=settings.strict)
        outcome.add_to_report(rewritten.context, chosen.kernels)
        compiled = audit.audited(compiled, rewritten.context, chosen.kernels)
        return after_waits(gm.graph, watch.reading(compiled, example_inputs, rewritten.inputs.kept))

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if self._used_cuda_graphs:
            _torch.reset_cuda_graphs()
            self._used_cuda_graphs = False
        store.clear()
        self._recompiles.clear()
        reporting.reset()


def _compile(
    rewritten: passes.Rewritten, kept: Sequence[Any], settings: Options
) -> tuple[Callable[..., Any], Chosen]:
    """All variants are compiled at once, so that no later step waits for the compiler."""
    chosen, config = Chosen(), dict(settings.inductor)
    replays = _torch.setting("triton.cudagraphs", config)
    ticket = None if replays or not rewritten.parts else fetching.new_ticket(rewritten.parts[0].device)

    def compile_with(gm: GraphModule, *more: Tensor) -> Callable[..., Any]:
        if ticket is not None:
            fetching.fetch_parts(gm, len(kept), rewritten.parts)
        given = [*kept, *_torch.fakes_like([*(rewritten.parts if ticket is None else [ticket]), *more])]
        compiled, own = lowerings.compile_graph(
            gm, given, config, settings.pins, settings.cuda_ops, settings.check_kernels
        )
        chosen.kernels = own.kernels | chosen.kernels
        chosen.fallbacks += own.fallbacks
        return compiled

    compiled = compile_with(rewritten.gm)
    if variants := rewritten.context.variants:
        sparse = compile_with(variants.sparse, variants.selection) if variants.sparse else None
        reusing = compile_with(variants.reusing, *variants.outputs)
        count, device = len(variants.outputs), variants.selection.device
        compiled = steps.Graphs(compiled, sparse, reusing, count, variants.sizes, device, replays)
    inputs = rewritten.inputs
    return inputs.adapt(compiled) if ticket is None else inputs.adapt_fetching(compiled, ticket), chosen


backend = Backend()
