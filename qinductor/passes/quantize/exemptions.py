"""What depends on a weight's place in the model around the graph: that it stays in float, or its plan.

Dynamo runs one graph for all blocks of a class, and tells them apart by nothing that decides this. So each
layer gets a guard, and a block whose layers are treated in another way gets a graph of its own.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx import Graph

from qinductor import _torch, plans, reporting
from qinductor.inplace.quantizer import layer_of
from qinductor.modules import precision
from qinductor.modules.slots import plain_name
from qinductor.options import Options, matches, skip_reason
from qinductor.passes.analysis.linears import is_held
from qinductor.passes.context import Context
from qinductor.reporting import Intended


def find_exemptions(graph: Graph, context: Context) -> None:
    reasons = _Reasons(context.options)
    for placeholder, value in context.values.items():
        if not (is_held(placeholder) and value.dim() > 1 and (behind := _torch.modules_behind(placeholder))):
            continue
        (module, source), name = behind[0], placeholder.meta["layer_name"]
        attribute = next((key for key, x in _matrices(module) if x is value), "")
        reasons.learn(module, behind[-1][0])
        reason, description = reasons.of(module, attribute), f"qinductor: {name} is not exempt"
        if isinstance(reason, _Scheme):
            context.planned[name], description = str(reason), f"qinductor: the plan has {name} in {reason}"
        elif reason:
            context.exemptions[name], description = (
                Intended(reason),
                f"qinductor: {name} stays in float ({reason})",
            )
        _torch.guard_module(source, partial(reasons.gives, reason, attribute), description)


def unmatched_globs(globs: Sequence[str], models: Sequence[nn.Module]) -> list[str]:
    """Those that name no matrix of any of the models."""
    names = [name for model in models if globs for name, *_ in named_matrices(model)]
    return [glob for glob in globs if not any(matches(glob, name) for name in names)]


class _Scheme(str):
    """Stands among the reasons for a layer that the plan quantizes."""


class _Reasons:
    """What follows from a module's place is worked out once, since the guards ask on every call."""

    def __init__(self, options: Options) -> None:
        self._options, self._globs = options, options.own_skips
        self._by_place: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()

    def of(self, module: nn.Module, attribute: str) -> str | None:
        return module.__dict__.get("kept_in_float") or self._by_place[module].get(attribute)

    def gives(self, reason: str | None, attribute: str, module: Any) -> bool:
        try:
            return self.of(module, attribute) == reason
        except (KeyError, TypeError, AttributeError):
            if not isinstance(module, nn.Module):
                return False
        self.learn(module, module)
        return self.of(module, attribute) == reason

    def learn(self, module: nn.Module, container: nn.Module) -> None:
        """``container`` stands for the model if what was compiled does not hold the module."""
        if module in self._by_place:
            return
        call = _torch.compiled_call()
        model = call.model if call.model is not None and module in set(call.model.modules()) else container
        found: dict[nn.Module, dict[str, str]] = {inner: {} for inner in model.modules()}
        for owner, attribute, reason in self._exempt(model, call.callers):
            if owner in found:
                found[owner].setdefault(attribute, reason)
        self._by_place.update({module: {}} | found)

    def _exempt(self, model: nn.Module, callers: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str, str]]:
        own = list(named_matrices(model))
        kept = {id(x): why for _, owner, _, x in own if (why := vars(owner).get("kept_in_float"))}
        yield from (
            (owner, attribute, kept[id(x)])
            for _, owner, attribute, x in own
            if id(x) in kept and "kept_in_float" not in vars(owner)  # tied to a layer that is kept
        )
        # A glob is read from the innermost module in which it matches anything.
        globs = list(self._globs)
        for root in (model, *callers):
            named = list(named_matrices(root)) if globs else []
            hits = [
                (glob, owner, key) for name, owner, key, _ in named for glob in globs if matches(glob, name)
            ]
            yield from ((owner, attribute, skip_reason(glob)) for glob, owner, attribute in hits)
            globs = [glob for glob in globs if glob not in {hit[0] for hit in hits}]
        if any(x.dtype == torch.float32 for *_, x in own):
            for root in (model, *callers):
                yield from _kept_in_float32(root)
        if plan := self._options.plan:
            # Its names are those of the module in which the most of them match.
            candidates = [list(named_matrices(root)) for root in (*callers[::-1], model)]
            named = min(candidates, key=lambda own: len(plan.unmatched(name for name, *_ in own)))
            if entries := plan.unmatched(name for name, *_ in named):
                reporting.warn(plans.unmatched_warning(entries), strict=self._options.strict)
            for name, owner, attribute, _ in named:
                if (scheme := self._options.planned(name)) and not attribute.startswith("weight_"):
                    yield owner, attribute, plans.IN_FLOAT if scheme == plans.FLOAT else _Scheme(scheme)


def _kept_in_float32(model: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    kept = precision.widened(model)
    for name, owner, attribute, _ in named_matrices(model, whole=True):
        if name in kept:
            yield owner, attribute, precision.KEPT


def _matrices(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    held = (*module.named_parameters("", False, False), *module.named_buffers("", False, False))
    return ((name, x) for name, x in held if not nn.parameter.is_lazy(x) and x.dim() > 1)


def named_matrices(model: nn.Module, *, whole: bool = False) -> Iterator[tuple[str, Any, Any, Tensor]]:
    """Each with its layer's name or its ``whole`` one, its module and its attribute."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in _matrices(module):
            name = plain_name(f"{prefix}.{attribute}".lstrip("."))
            yield (
                name if whole else layer_of(name.removesuffix("_codes")),
                module,
                attribute,
                tensor,
            )
