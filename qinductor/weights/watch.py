"""Tell whether a tensor's values may have changed, from any thread.

A version counter misses ``weight.data += delta``, which is how peft merges a LoRA. So a tensor on the CPU is
checksummed. On a GPU that would stall the host, and the storage's copy-on-write mark serves instead: torch
clears it whenever it hands out a writable pointer. The mark is set only where it tells the whole truth, and
any other tensor counts as changed on every call.
"""

import ctypes
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch

# Setting the mark and clearing it both swap the storage's pointer, and torch guards neither. So they happen
# under this lock, and never while a graph's kernels may be clearing it.
_lock = threading.RLock()
# For each graph that is running, the matrices that its kernels read.
_in_use: dict[int, Sequence[Tensor]] = {}

# How many marks have been set, and that count when each storage was last marked.
_marks = 0
_epochs: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

_listener: list[torch.library.Library] = []


def stamp(tensor: Tensor, *, has_aliases: bool = False) -> Hashable | None:
    """A value that differs from the tensor's earlier stamps if it may have been written since, or None if
    that cannot be told.

    ``has_aliases`` vouches that whatever else holds the memory is an ordinary tensor.
    """
    global _marks
    if _is_checksummed(tensor):
        return _checksum(tensor), _torch.version(tensor)
    with _lock:
        epoch = _epochs.get(tensor.untyped_storage()) if _torch.is_copy_on_write(tensor) else None
        if epoch is None:
            # A pointer that was taken before the mark, as by DLPack, would write past it.
            if not (has_aliases or _torch.is_sole_owner(tensor)) or not _mark(tensor):
                return None
            epoch = _epochs[tensor.untyped_storage()] = _marks = _marks + 1
        return epoch, _torch.version(tensor)


def glance(tensors: Sequence[Tensor]) -> Hashable | None:
    """A cheaper ``stamp`` of several tensors, which also changes when any other is marked."""
    with _lock:
        is_marked = not _is_checksummed(tensors[0]) and all(map(_torch.is_copy_on_write, tensors))
        return (_marks, *map(_torch.version, tensors)) if is_marked else None


def reading(
    compiled: Callable[..., Any], examples: Sequence[Any], positions: Sequence[int]
) -> Callable[..., Any]:
    """Keep the mark off the matrices at these positions while a graph runs.

    A Triton kernel takes a writable pointer even to read, as that of a tied embedding does.
    """
    matrices = [at for at in positions if _may_be_marked(examples[at])]
    if not matrices:
        return compiled

    def call(*args: Any) -> Any:
        tensors = [args[at] for at in matrices]
        try:
            with _lock:
                _in_use[id(tensors)] = tensors
                _unmark(tensors)
            return compiled(*args)
        finally:
            _in_use.pop(id(tensors), None)

    return call


def reset() -> None:
    with _lock:
        _epochs.clear()
        _listener.clear()


def _is_checksummed(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _may_be_marked(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.dim() > 1 and not _is_checksummed(value)


def _mark(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    _epochs.pop(storage, None)
    is_read = any(x.untyped_storage() is storage for tensors in list(_in_use.values()) for x in tensors)
    # Storage is not resizable if torch did not allocate it, and then its owner writes past torch.
    if is_read or not storage.resizable() or not _mark_works():
        return False
    try:
        _torch.mark_copy_on_write(tensor)
    except RuntimeError:  # an allocator with its own context, such as that of memory shared between processes
        return False
    if not _listener:
        # A GPU's multi-tensor kernels write through read-only pointers, which would leave the mark in place.
        # diffusers copies EMA weights that way, through `.data`, and fused optimizers bump no version either.
        _listener.append(_torch.before_multi_tensor_writes(_unmark))
    return True


def _unmark(tensors: Sequence[Tensor]) -> None:
    with _lock:
        for tensor in tensors:
            if tensor.layout == torch.strided and _torch.is_copy_on_write(tensor):
                tensor.data_ptr()


@cache
def _mark_works() -> bool:
    """The mark is private to torch, so see it work before relying on it."""
    probe = torch.zeros(1, device="cpu")
    _torch.mark_copy_on_write(probe)
    marked = _torch.is_copy_on_write(probe)
    probe.data.add_(1)
    return marked and not _torch.is_copy_on_write(probe)


def _checksum(tensor: Tensor) -> int:
    dense = tensor.detach().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
