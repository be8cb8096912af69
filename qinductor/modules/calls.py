"""Record the calls that a user's function makes of a model, and make them again."""

import copy
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import _torch

# Beyond this, every other call is let go.
_MOST_BYTES = 1 << 30
_DEVICES = ("cpu", "cuda")


class Call:
    """It gives one result each time it is made, even if it writes to its arguments or draws noise."""

    def __init__(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self.function, (self._arguments, self.nbytes) = function, _copied((args, kwargs or {}))
        self._casts = {
            kind: torch.get_autocast_dtype(kind) for kind in _DEVICES if torch.is_autocast_enabled(kind)
        }

    def __call__(self) -> list[Tensor]:
        """The float tensors among its results, but for arguments that it only hands back."""
        args, kwargs = _copied(self._arguments)[0]
        gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
        with _eagerly(), torch.random.fork_rng(gpus), ExitStack() as stack:
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            given = dict(zip(map(id, _floats_in((args, kwargs))), _floats_in(self._arguments), strict=True))
            results = _floats_in(self.function(*args, **kwargs))
            return [x for x in results if id(x) not in given or not torch.equal(x, given[id(x)])]


def record(model: nn.Module, run: Callable[[], Any]) -> list[Call]:
    """The model's calls, and those of its parts outside them, as of an encoder by ``generate``.

    If ``run`` reaches the layers by another method than a call of the model, it is itself the one call.
    """
    if not isinstance(model, nn.Module) or not callable(run) or isinstance(run, nn.Module):
        raise TypeError("qinductor: give a module, and a function without arguments that uses it")
    if getattr(model, "is_cache_enabled", False):
        raise ValueError("qinductor: the model's cache would skip layers. Call `disable_cache()` for now.")
    calls: dict[nn.Module, list[Call]] = defaultdict(list)
    counts, stride, depth = Counter[nn.Module](), 1, 0

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal stride, depth
        depth += 1
        if depth > 1:
            return
        if counts[module] % stride == 0:
            calls[module].append(Call(module, args, kwargs))
        counts[module] += 1
        if len(calls[module]) > 2 and sum(x.nbytes for own in calls.values() for x in own) > _MOST_BYTES:
            calls.update({module: own[::2] for module, own in calls.items()})
            stride *= 2

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with _eagerly(), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        run()
    if not calls:
        raise ValueError("qinductor: `run` did not use the model")
    return [call for own in calls.values() for call in own] if model in calls else [Call(run)]


def spread(calls: Sequence[Call], count: int) -> list[Call]:
    """Of each function at most so many, evenly spaced from the first to the last."""
    by_function = defaultdict(list)
    for call in calls:
        by_function[call.function].append(call)
    shares = [at / max(count - 1, 1) for at in range(count)]
    return [
        *dict.fromkeys(own[round(share * (len(own) - 1))] for own in by_function.values() for share in shares)
    ]


@contextmanager
def statistics_kept(model: nn.Module) -> Iterator[None]:
    """A batch norm in training mode would learn from every call."""
    norms = (x for x in model.modules() if x.training and getattr(x, "track_running_stats", False))
    before = [(x, x.clone()) for norm in norms for x in norm.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.copy_(value)


@contextmanager
def _eagerly() -> Iterator[None]:
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def _copied(arguments: Any) -> tuple[Any, int]:
    """With copies of the tensors, generators and caches of keys, and the bytes of those."""
    memo: dict[int, Any] = {}

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
            return memo[id(leaf)] if id(leaf) in memo else memo.setdefault(id(leaf), leaf.detach().clone())
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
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
