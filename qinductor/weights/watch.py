"""Tell whether a tensor's values may have changed.

A version counter misses ``weight.data += delta``, which is how peft merges a LoRA. The storage's
copy-on-write mark does not: torch clears it whenever it hands out a writable pointer. Storage that cannot
carry the mark is checksummed on the CPU, and counts as changed on every call elsewhere.
"""

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

from qinductor import _torch

_clock = itertools.count()

# When each storage was last found unmarked; None for one that cannot be marked.
_epochs: weakref.WeakKeyDictionary[torch.UntypedStorage, int | None] = weakref.WeakKeyDictionary()

_listener: list[torch.library.Library] = []


def stamp(tensor: Tensor) -> Hashable:
    """A value that differs from the tensor's earlier stamps if it may have been written since."""
    storage = tensor.untyped_storage()
    epoch = _epochs.get(storage, -1)
    if epoch == -1 or (epoch is not None and not _torch.is_copy_on_write(tensor)):
        epoch = _epochs[storage] = next(_clock) if _mark(tensor) else None
    if epoch is not None:
        return epoch, _torch.version(tensor)
    return _checksum(tensor) if tensor.is_cpu else object()


def forgive(tensor: Tensor) -> None:
    """Restore the mark after code that only read the tensor; a Triton kernel clears it even so.

    Nothing else may have run since the last ``stamp``.
    """
    if _epochs.get(tensor.untyped_storage()) is not None and not _torch.is_copy_on_write(tensor):
        _mark(tensor)


def is_blind(tensor: Tensor) -> bool:
    """Whether every stamp of a tensor, stamped before, differs from the last."""
    return not tensor.is_cpu and _epochs.get(tensor.untyped_storage()) is None


def _mark(tensor: Tensor) -> bool:
    # Storage stops being resizable when NumPy or a mapped file shares it, and their writes bypass torch.
    if not tensor.untyped_storage().resizable() or not _mark_works():
        return False
    try:
        _torch.mark_copy_on_write(tensor)
    except RuntimeError:  # an allocator with its own context, such as pinned or shared memory
        return False
    if not tensor.is_cpu and not _listener:
        _listener.append(_torch.before_multi_tensor_writes(_unmark))
    return True


def _unmark(tensors: Sequence[Tensor]) -> None:
    """A GPU's multi-tensor kernels write through read-only pointers, which would leave the mark in place.

    diffusers copies EMA weights that way, through ``.data``, and fused optimizers bump no version either.
    """
    for tensor in tensors:
        if tensor.layout == torch.strided and _torch.is_copy_on_write(tensor):
            tensor.data_ptr()


def reset() -> None:
    _epochs.clear()
    _listener.clear()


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
