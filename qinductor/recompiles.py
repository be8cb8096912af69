"""Make Dynamo's ``recompile_limit`` hold for each set of adapters, and tell when it is reached.

Dynamo compiles a block again for each new adapter, and past its limit runs it uncompiled. The limit is there
to stop a function that never settles, so only the graphs of the model as it is now should count.
"""

import os
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from qinductor import _torch, reporting
from qinductor.options import Options

# Where peft's layers note which adapters are active, fused or switched off.
_SWITCHES = ("_active_adapter", "merged_adapters", "_disable_adapters")
# Where ours note their layout, or that they stay in float. Blocks that differ in these cannot share a graph.
_FORMS = ("weight_form", "kept_in_float")
# A function keeps so many times `recompile_limit` graphs for adapters that may come back.
_SPARE = 4

_Modules = tuple[weakref.ref[nn.Module], ...]


@dataclass
class _Origin:
    """What a graph was compiled for."""

    modules: _Modules
    state: int
    block: int | None  # under a plan, any block may need graphs of its own
    is_dropped: bool = False


class Recompiles:
    """Keeps the books of one backend. No other backend's graph is dropped, or left out of a count."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._origins: dict[Hashable, _Origin] = {}
        _torch.before_each_compile(self._before_compile)

    def clear(self) -> None:
        self._origins.clear()

    def _before_compile(self, attempt: _torch.Attempt) -> None:
        is_ours = attempt.backend is self._backend
        graphs = {graph: self._origins[graph] for graph in attempt.graphs() if graph in self._origins}
        if not (is_ours or graphs):
            return
        modules = attempt.modules()
        has_plan = (attempt.backend_arguments.get("options") or {}).get("plan") or os.environ.get(
            "QINDUCTOR_PLAN"
        )
        origin = _Origin(
            tuple(map(weakref.ref, modules)),
            _state_of(modules),
            id(modules[0]) if has_plan and modules else None,
        )
        # Also for another backend, or our graphs for other adapters would use up its room.
        _make_room(attempt, graphs, origin)
        if is_ours:
            _torch.call_on_reset(self._backend)
            _warn_at_limit(attempt)
            self._origins[attempt.id] = origin


def _make_room(attempt: _torch.Attempt, graphs: dict[Hashable, _Origin], new: _Origin) -> None:
    """Another model's graphs are in use, so they are kept, and the accumulated limit bounds them."""

    states = cache(_state_of)

    def state_now(modules: _Modules) -> int:
        return states(tuple(module for reference in modules if (module := reference()) is not None))

    others = {
        graph: x
        for graph, x in graphs.items()
        if x.is_dropped or (x.state, x.block) != (new.state, new.block)
    }
    stale = {graph: x for graph, x in others.items() if x.is_dropped or x.state != state_now(x.modules)}
    attempt.leave_out_of_limit(others)
    attempt.leave_out_of_accumulated_limit(stale)
    surplus = [graph for graph, x in stale.items() if not x.is_dropped][_SPARE * attempt.recompile_limit :]
    attempt.drop(surplus)
    for graph in surplus:
        stale[graph].is_dropped = True


def _state_of(modules: Iterable[nn.Module]) -> int:
    """Changes with the adapters, and not with values, or with the types and devices that hooks switch."""
    return hash(tuple(fact for module in modules for fact in _facts(module)))


def _facts(model: nn.Module) -> Iterator[Hashable]:
    for name, parameter in model.named_parameters():
        yield name, None if nn.parameter.is_lazy(parameter) else parameter.shape
    for name, module in model.named_modules():
        yield from (
            (name, repr(vars(module)[switch])) for switch in (*_SWITCHES, *_FORMS) if switch in vars(module)
        )


def _warn_at_limit(attempt: _torch.Attempt) -> None:
    if not (reached := attempt.limit_reached()):
        return
    options = Options.read(attempt.backend_arguments.get("options") or {}, os.environ)
    if not options.disable:
        reporting.warn(
            "`{}` has reached `torch._dynamo.config.{}` ({}), so calls that fit none of its graphs run "
            "uncompiled and in float, as do those with adapters loaded later. `TORCH_LOGS=recompiles` shows "
            "why it was compiled so often. Remove the cause or raise the limit, then call "
            "`torch.compiler.reset()`.".format(attempt.function, *reached),
            strict=options.strict,
        )
