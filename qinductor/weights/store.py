"""The quantized copies. One lives as long as the storage of its float weights, and serves every graph."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qinductor import reporting
from qinductor.layouts import Layout
from qinductor.weights import watch


@dataclass(frozen=True)
class Source:
    """A float weight among a graph's inputs."""

    name: str
    position: int
    order: tuple[int, ...]  # as in `QuantizedWeight`


@dataclass(frozen=True)
class Pack:
    """Weights that one GEMM multiplies, to be quantized one below the other."""

    sources: tuple[Source, ...]
    layout: Layout


@dataclass
class _Copy:
    parts: dict[str, Tensor]
    storages: set[int]  # of its weights, by identity
    stamps: list[Hashable] | None = None  # None while the parts cannot be trusted
    misses: int = 0  # the calls in a row that had to quantize
    finalizers: list[weakref.finalize] = field(default_factory=list)


# So many calls in a row that quantize one weight draw a warning. An error needs more, to be sure that they
# are not a run of deliberate changes.
_SUSPICIOUS_MISSES = {12: False, 32: True}

_copies: dict[Hashable, _Copy] = {}
_quantizing = threading.Lock()


def parts(pack: Pack, inputs: Sequence[Tensor], *, strict: bool) -> Iterable[Tensor]:
    """The quantized parts of the weights as they are now."""
    weights = [inputs[source.position] for source in pack.sources]
    key = (pack.layout, *map(_identity, pack.sources, weights))
    stamps = [watch.stamp(weight) for weight in weights]
    copy = _copies.get(key)
    if copy is not None and copy.stamps == stamps:
        copy.misses = 0
        return copy.parts.values()
    with _quantizing:
        copy = _copies.get(key)
        if copy is not None and copy.stamps == stamps:  # another thread was first
            return copy.parts.values()
        try:
            copy = _quantize(key, pack, weights)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(_out_of_memory(pack, weights[0].device)) from error
        if None not in stamps and stamps == [watch.stamp(weight) for weight in weights]:
            if not weights[0].is_cpu:  # a later call may be on another stream
                torch.accelerator.current_stream(weights[0].device).synchronize()
            copy.stamps = stamps
        misses = copy.misses = copy.misses + 1
    if misses in _SUSPICIOUS_MISSES:
        reporting.warn(
            "some weights are quantized again on every call, which is slow. They are written between calls, "
            "or their changes cannot be seen because something else holds their memory, such as a state dict "
            "or a tied embedding. Call `qinductor.quantize_` on the model, or name those layers in `skip`.",
            strict=strict and _SUSPICIOUS_MISSES[misses],
            advice="`qinductor.quantize_`",
        )
    return copy.parts.values()


def bytes_held(weights: Iterable[Tensor]) -> int:
    """The size of these weights' copies."""
    return sum(part.nbytes for copy in _copies_of(weights).values() for part in copy.parts.values())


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


def _identity(source: Source, weight: Tensor) -> Hashable:
    storage = id(weight.untyped_storage())
    return storage, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, source.order


def _quantize(key: Hashable, pack: Pack, weights: Sequence[Tensor]) -> _Copy:
    device = weights[0].device
    # Parts made under inference mode could not be written again outside it.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        matrices = [w.permute(s.order).flatten(1) for s, w in zip(pack.sources, weights, strict=True)]
        copy = _copies.get(key)
        if copy is None:
            empty = pack.layout.empty(sum(map(len, matrices)), matrices[0].shape[1], device)
            copy = _Copy(empty, {id(weight.untyped_storage()) for weight in weights})
            # The storage is watched, not the parameter: `swap_tensors` refuses one with a weak reference.
            copy.finalizers = [weakref.finalize(w.untyped_storage(), _drop, key) for w in weights]
            _copies[key] = copy
        # Writing in place keeps the addresses that CUDA graphs have recorded.
        copy.stamps = None
        pack.layout.quantize(matrices, copy.parts)
    reporting.current().quantizations += len(weights)
    return copy


def _drop(key: Hashable) -> None:
    if copy := _copies.pop(key, None):
        for finalizer in copy.finalizers:
            finalizer.detach()


def _out_of_memory(pack: Pack, device: torch.device) -> str:
    parts = (part for copy in list(_copies.values()) for part in copy.parts.values())
    held = sum(part.nbytes for part in parts if part.device == device)
    return (
        f"qinductor: out of memory on {device} while quantizing {pack.sources[0].name!r}. The quantized "
        f"copies are kept beside the float weights and take one more byte a weight ({held / 2**30:.2f} GiB "
        "so far). Use `qinductor.quantize_`, which frees the float weights. Or move other models off the "
        "device, leave some layers in float with the `skip` option, or "
        "set `scheme` to 'none'. The model is unchanged, and `torch.compiler.reset()` frees the copies."
    )
