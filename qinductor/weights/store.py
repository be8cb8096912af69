"""The cache of quantized copies. One serves every graph, and does not outlive its weights' storage."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch, reporting
from qinductor.weights import memory, watch
from qinductor.weights.packs import Pack, Parts

_ALIGNMENT = 256
# So many calls in a row that quantize one weight again are not a run of deliberate changes.
_SUSPICIOUS_MISSES = 12

_copies: dict[Hashable, "_Copy"] = {}
_kinds: dict[Hashable, int] = {}
_lock = threading.RLock()


class Group:
    """Packs that a graph reads one after the other, and whose copies share a block of memory."""

    def __init__(self, packs: Sequence[Pack]) -> None:
        self.packs, self.size = packs, 0
        self.positions = [source.position for pack in packs for source in pack.sources]
        self.device = packs[0].device
        self._places: list[dict[str, tuple[int, tuple[int, ...], torch.dtype]]] = []
        for pack in packs:
            self._places.append({})
            for name, (shape, dtype) in pack.layout.part_types(*pack.shape).items():
                self._places[-1][name] = self.size, shape, dtype
                self.size += -(-torch.Size(shape).numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        form = tuple((pack.layout, *((s.shape, s.dtype, s.order) for s in pack.sources)) for pack in packs)
        with _lock:  # a number is quicker to hash on each call
            self.kind = _kinds.setdefault(form, len(_kinds))

    def stamps(self, pack: int, inputs: Sequence[Tensor]) -> list[Hashable] | None:
        found = [watch.stamp(inputs[source.position]) for source in self.packs[pack].sources]
        return None if None in found else found

    def parts_in(self, block: Tensor) -> list[Parts]:
        def part(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return block[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)

        return [{name: part(*place) for name, place in places.items()} for places in self._places]


def in_groups(packs: Sequence[Pack], *, yields: bool) -> Iterator[Group]:
    members: list[Pack] = []
    size, device = 0, None
    for pack in packs:
        alone = Group([pack])
        limit = memory.largest_block(alone.device) if yields else 0
        if members and (alone.device != device or size + alone.size > limit):
            yield Group(members)
            members, size = [], 0
        members.append(pack)
        size, device = size + alone.size, alone.device
    if members:
        yield Group(members)


@dataclass
class _Copy:
    memory: memory.Memory
    storages: set[int]  # of its weights, by identity
    finalizers: list[Any]
    block: Tensor | None = None  # what the parts are views of
    parts: list[Parts] = field(default_factory=list)
    stamps: list[Any] = field(default_factory=list)  # of each pack; None while it cannot be trusted
    glance: Hashable = None  # at its weights, when the stamps were last found unchanged
    filled: tuple[int, Any] | None = None  # on a GPU, the stream that wrote last, and an event after that
    misses: int = 0  # the calls in a row that had to quantize
    captured: object = None  # a pin, once a CUDA graph has recorded the addresses


def copies(group: Group, inputs: Sequence[Tensor], *, yields: bool) -> tuple[list[Parts], object] | None:
    """The parts of each pack, for the weights as they are now, and a pin to keep while they are read.

    Copies that ``yield`` may find no room. Any others keep their addresses, as CUDA graphs need.
    """
    weights = [inputs[at] for at in group.positions]
    storages = map(id, map(Tensor.untyped_storage, weights))
    key = group.kind, yields, *storages, *map(Tensor.storage_offset, weights), *map(Tensor.stride, weights)
    is_captured = yields and group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    copy = _copies.get(key) or (None if is_captured else _new_copy(key, group, weights, yields))
    if copy is None or (pin := copy.memory.pin()) is None:
        return None
    if _is_current(copy, group, inputs, watch.glance(weights)):
        copy.misses = 0
    elif is_captured:
        return None
    else:
        # Parts made under inference mode could not be written again outside it.
        with _lock, torch.inference_mode(False):
            _fill(copy, group, inputs)
    if is_captured:
        copy.captured = pin
    elif copy.filled and copy.filled[0] != _torch.raw_stream(group.device.index):
        copy.filled[1].wait(torch.cuda.current_stream(group.device))
    return copy.parts, pin


def _is_current(copy: _Copy, group: Group, inputs: Sequence[Tensor], glance: Hashable) -> bool:
    if copy.block is not copy.memory.bytes:
        return False
    if glance is None or glance != copy.glance:
        if None in copy.stamps or copy.stamps != [group.stamps(at, inputs) for at in range(len(group.packs))]:
            return False
        copy.glance = glance
    return True


def _new_copy(key: Hashable, group: Group, weights: Sequence[Tensor], yields: bool) -> _Copy | None:
    with _lock, torch.inference_mode(False):
        if key not in _copies and (room := memory.obtain(group.size, group.device, yields=yields)):
            storages = [weight.untyped_storage() for weight in weights]
            # The storage is watched, not the parameter: `swap_tensors` refuses one with a weak reference.
            finalizers = [weakref.finalize(storage, _drop, key) for storage in storages]
            _copies[key] = _Copy(room, set(map(id, storages)), finalizers)
        return _copies.get(key)


def _fill(copy: _Copy, group: Group, inputs: Sequence[Tensor]) -> None:
    """Other threads trust the stamps, so those are set last."""
    stamps = [group.stamps(at, inputs) for at in range(len(group.packs))]
    is_new = copy.block is not copy.memory.bytes
    known = [None] * len(stamps) if is_new else copy.stamps
    copy.glance, copy.stamps = None, [None] * len(stamps)
    if is_new:
        copy.parts, copy.block = group.parts_in(copy.memory.bytes), copy.memory.bytes
    stale = [at for at, stamp in enumerate(stamps) if stamp is None or stamp != known[at]]
    for at in stale:
        group.packs[at].quantize(inputs, copy.parts[at])
        if stamps[at] != group.stamps(at, inputs):
            stamps[at] = None  # it was written meanwhile
    if stale and group.device.type == "cuda":
        stream = torch.cuda.current_stream(group.device)
        if copy.filled:  # the new event stands for the packs that another stream wrote, too
            copy.filled[1].wait(stream)
        copy.filled = stream.cuda_stream, stream.record_event()
    copy.stamps = stamps
    copy.misses += bool(stale) and not is_new
    if stale and copy.misses == _SUSPICIOUS_MISSES:
        reporting.note(
            "some weights are quantized again on every call. They are written between calls, or something "
            "else holds their memory, such as a state dict or a tied embedding. `quantize_` would spare that"
        )


def bytes_held(weights: Iterable[Tensor]) -> int:
    """The memory that these weights' copies withhold from others."""
    return sum(copy.memory.taken for copy in _copies_of(weights).values())


def forget(weights: Iterable[Tensor]) -> None:
    for key in _copies_of(weights):
        _drop(key)


def _copies_of(weights: Iterable[Tensor]) -> dict[Hashable, _Copy]:
    storages = {id(weight.untyped_storage()) for weight in weights}
    return {key: copy for key, copy in list(_copies.items()) if copy.storages & storages}


def clear() -> None:
    for key in list(_copies):
        _drop(key)
    watch.reset()


def _drop(key: Hashable) -> None:
    if copy := _copies.pop(key, None):
        for finalizer in copy.finalizers:
            finalizer.detach()
        copy.memory.release()
