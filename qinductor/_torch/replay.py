"""Run a call of Dynamo's graph again on fake tensors, and see which operators it reaches."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

from qinductor._torch.dynamo import tracing
from qinductor._torch.tensors import is_subclass, tensors_in, written_arguments

__all__ = ["Replay", "is_aten_name", "may_return_argument", "replay"]

# These always update the running statistics, and their schemas do not say so.
_UPDATE_STATISTICS = ("batch_norm_update_stats", "batch_norm_gather_stats")


class Replay(NamedTuple):
    written: frozenset[int]  # positions among the tensors that the call was given
    operators: frozenset[str]  # such as "aten::mm"
    has_result: bool


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.operators: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "prim":
            self.operators.add(op._schema.name)
            self.written += _written_by(op, args, kwargs)
            # Without autograd a composite arrives whole, and its schema need not tell what its parts write.
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return op(*args, **kwargs)


def _written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = written_arguments(op, args, kwargs)
    # The oldest norms write their statistics in training, and do not declare it.
    trains = "running_mean" in given and any(map(given.get, ("training", "train", "use_input_stats")))
    if trains or op._opname.startswith(_UPDATE_STATISTICS):
        written += [given.get("running_mean"), given.get("running_var")]
    return tensors_in(written)


def replay(call: Callable[[list[Tensor]], Any], fakes: Sequence[Tensor]) -> Replay | None:
    """What ``call`` does with stand-ins for traced tensors, which stay as they are. None if it fails."""
    shape_env = getattr(maybe_get_fake_mode(fakes[0]), "shape_env", None)
    # The call may have run under autocast, without which it would refuse a mix of types.
    narrow = {x.dtype for x in fakes} & {torch.float16, torch.bfloat16}
    widened = narrow if len(narrow) + any(x.dtype == torch.float32 for x in fakes) > 1 else set()
    try:
        with tracing(fakes), shape_env.ignore_fresh_unbacked_symbols() if shape_env else nullcontext():
            given = [x.float() if x.dtype in widened and not is_subclass(x) else x.data for x in fakes]
            with _Recorder() as recorder:
                result = call(given)
    except Exception:
        return None
    memory = {_memory(x) for x in recorder.written}
    written = frozenset(at for at, x in enumerate(given) if _memory(x) in memory)
    return Replay(written, frozenset(recorder.operators), result is not None)


def _memory(fake: Tensor) -> int | None:
    """All subclasses count as one, since their views cannot be told."""
    return None if is_subclass(fake) else id(fake.untyped_storage())


def _overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, x) for x in packet.overloads()] if isinstance(packet, OpOverloadPacket) else []


@cache
def is_aten_name(name: str) -> bool:
    return bool(_overloads(name))


@cache
def may_return_argument(name: str) -> bool:
    """Whether the ATen operator of a name returns an argument or a view of one, for some strides or flags."""
    return any(
        any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns)
        or (torch.Tag.maybe_aliasing_or_mutating in op.tags and "norm" not in name)
        for op in _overloads(name)
    )
