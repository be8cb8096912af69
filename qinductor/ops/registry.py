"""Ops that may stand in for qinductor's own. ``docs/custom-kernels.md`` tells how to write one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from qinductor import _torch
from qinductor.ops import block_ops, fused

# A call's arguments by name.
Arguments = Mapping[str, Any]


def name_of(target: Any) -> str:
    """As ``register_candidate`` takes it, and as the report gives it."""
    return target.name().removeprefix("qinductor::")


_OPS = (fused.quantize, fused.scaled_mm, fused.scaled_conv, fused.map_rows, *block_ops.DEFINITIONS)
TARGETS = {name_of(op): op for op in _OPS}


@dataclass(frozen=True, eq=False)
class Candidate:
    """An op that may run the calls of ``target`` that it ``accepts``."""

    target: Any
    op: Any
    accepts: Callable[[Any], bool | str]
    is_built_in: bool = False

    @property
    def name(self) -> str:
        return self.op.name()

    def takes(self, arguments: Arguments) -> dict[str, Any]:
        """Those of a call's arguments that the op declares."""
        return {parameter.name: arguments[parameter.name] for parameter in _torch.parameters_of(self.op)}

    def verdict(self, arguments: Arguments) -> bool | str:
        """True, or else False or the reason. An op gets no call with an optional argument that it lacks."""
        taken = self.takes(arguments)
        for name in (p.name for p in _torch.parameters_of(self.target) if p.has_default_value()):
            given = arguments.get(name)
            if name not in taken and given is not False and given not in (None, ""):
                return f"it has no argument `{name}`"
        verdict: bool | str | None = self.accepts(SimpleNamespace(**arguments))
        return "its predicate returned None" if verdict is None else verdict

    def remove(self) -> None:
        """Graphs that are compiled already keep the op, until ``torch.compiler.reset()``."""
        if self in _registered:
            _registered.remove(self)


class Selector(Protocol):
    def winner(self, target: Any, calls: Sequence[Arguments], notes: list[str]) -> Candidate | None:
        """Who runs all these calls of an op; None for the templates. The others' reasons go to ``notes``."""


_registered: list[Candidate] = []


def registered(target: Any) -> list[Candidate]:
    return [candidate for candidate in _registered if candidate.target is target]


def of_users() -> list[Candidate]:
    return [candidate for candidate in _registered if not candidate.is_built_in]


def built_in(target: Any, accepts: Callable[[Any], bool | str]) -> Callable[[Callable[..., Any]], Candidate]:
    """Register a function as a ``composite`` op, which runs every call that it accepts."""

    def register(definition: Callable[..., Any]) -> Candidate:
        _registered.append(Candidate(target, fused.composite(definition), accepts, is_built_in=True))
        return _registered[-1]

    return register


def register_candidate(target: str, op: Any, accepts: Callable[[Any], bool | str]) -> Candidate:
    """Have a ``torch.library`` op autotuned against qinductor's own kernels for its op ``target``.

    ``op`` declares any of the target's arguments, under their names, and returns what the target returns.
    ``accepts`` gets all the arguments of a call as attributes, with fake tensors. It returns True to take
    part, and otherwise False or a reason for the report. The result's ``remove()`` withdraws the op.
    """
    if target not in TARGETS:
        raise ValueError(
            f"qinductor: there is no op {target!r} to stand in for; use one of {', '.join(TARGETS)}"
        )
    overload = _torch.overload_of(op)
    if overload is None or not callable(accepts):
        raise TypeError(
            "qinductor: a candidate is an op of `torch.library`, and a function that says what it accepts"
        )
    known = [parameter.name for parameter in _torch.parameters_of(TARGETS[target])]
    for parameter in _torch.parameters_of(overload):
        if parameter.name not in known:
            raise ValueError(
                f"qinductor: {overload.name()} has the argument `{parameter.name}`, "
                f"but those of {target} are {', '.join(known)}"
            )
        if parameter.alias_info:
            raise ValueError(
                f"qinductor: {overload.name()} must neither write `{parameter.name}` nor return a view of it"
            )
    if (given := _torch.count_results(overload)) != (wanted := _torch.count_results(TARGETS[target])):
        raise ValueError(f"qinductor: {target} has {wanted} results, but {overload.name()} declares {given}")
    for earlier in registered(TARGETS[target]):
        if earlier.name == overload.name():
            earlier.remove()
    _registered.append(Candidate(TARGETS[target], overload, accepts))
    return _registered[-1]
