"""Record the calls that a user's function makes of a model, and make them again."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qinductor import _torch

# Beyond this, every other call is let go.
_MOST_BYTES = 1 << 30
_DEVICES = ("cpu", "cuda")
_T = TypeVar("_T")


class Call:
    """It gives one result each time it is made, even if it writes to its arguments or draws noise."""

    def __init__(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self._function, (self._arguments, self.nbytes) = function, _copied((args, kwargs or {}))
        self._casts = {
            kind: torch.get_autocast_dtype(kind) for kind in _DEVICES if torch.is_autocast_enabled(kind)
        }

    def __call__(self) -> list[Tensor]:
        """The float tensors among its results."""
        args, kwargs = _copied(self._arguments)[0]
        gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
        with _eagerly(), torch.random.fork_rng(gpus), ExitStack() as stack:
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return [*_floats_in(self._function(*args, **kwargs))]


def record(model: nn.Module, run: Callable[[], Any]) -> list[Call]:
    """If ``run`` reaches the model's layers by another method than a call, it is itself the one call."""
    if not isinstance(model, nn.Module) or not callable(run) or isinstance(run, nn.Module):
        raise TypeError("qinductor: give a module, and a function without arguments that uses it")
    calls: list[Call] = []
    count, stride, depth, is_used = 0, 1, 0, False

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal count, stride, depth
        if not depth and count % stride == 0:
            calls.append(Call(model, args, kwargs))
        if len(calls) > 2 and sum(call.nbytes for call in calls) > _MOST_BYTES:
            calls[:], stride = calls[::2], 2 * stride
        count, depth = count + (not depth), depth + 1

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    def use(*_: Any) -> None:
        nonlocal is_used
        is_used = True

    with _eagerly(), ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
        stack.enter_context(model.register_forward_hook(leave, always_call=True))
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(use))
        run()
    if not is_used:
        raise ValueError("qinductor: `run` did not use the model")
    return calls or [Call(run)]


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """At most so many, evenly spaced from the first to the last."""
    places = (round(at * (len(items) - 1) / max(count - 1, 1)) for at in range(count))
    return [items[at] for at in dict.fromkeys(places)]


@contextmanager
def _eagerly() -> Iterator[None]:
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def _copied(arguments: Any) -> tuple[Any, int]:
    """With copies of the tensors and of caches of keys, and the bytes of those."""
    memo: dict[int, Any] = {}

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
            return memo[id(leaf)] if id(leaf) in memo else memo.setdefault(id(leaf), leaf.detach().clone())
        return copy.deepcopy(leaf, memo) if type(leaf).__name__.endswith("Cache") else leaf

    copied = _torch.tree_map(own, arguments)
    return copied, sum(x.nbytes for x in memo.values() if isinstance(x, Tensor))


def _floats_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield from [result] * (result.is_floating_point() and result.numel() > 0)
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _floats_in(part)
    elif dataclasses.is_dataclass(result):
        yield from _floats_in(vars(result))
