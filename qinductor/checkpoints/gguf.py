"""The GGUF container. Its header is read by the gguf package, and its tensors as any others."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from qinductor.checkpoints.container import Entry, stamp_of
from qinductor.layouts.gguf import TYPES
from qinductor.reporting import CheckpointError

_PLAIN = {
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
# ComfyUI-GGUF reshapes a tensor to suit its blocks, and records the shape under this key and its name.
_SHAPE_KEY = "comfy.gguf.orig_shape."


@dataclass(frozen=True, kw_only=True)
class Blocks(Entry):
    """A layer's matrix in one of GGUF's types. The entry itself stands for the bytes of its rows."""

    kind: str
    data: Entry

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        return self.data.load(device).reshape(self.shape)


@dataclass(frozen=True, kw_only=True)
class _Decoded(Entry):
    """Any other tensor in blocks, such as a vector or a convolution. It is read as floats."""

    kind: str
    data: Entry

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        if torch.device(device).type == "meta":
            return super().load(device)
        layout = TYPES[self.kind]
        parts = layout.parts_of(self.data.load().view(-1, layout.block.size))
        return layout.decode(parts, layout.block.columns, self.dtype).view(self.shape).to(device)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.load()[rows]

    def chunks(self) -> Iterator[Tensor]:
        yield self.load()


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    import gguf

    with path.open("rb") as file:
        stamp = stamp_of(file)
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        is_short = isinstance(error, IndexError) or "reshape" in str(error) or "dtype" in str(error)
        cause = (
            f"cut off, at {stamp[0]} bytes. Download it again" if is_short else f"damaged or unknown: {error}"
        )
        raise CheckpointError(f"qinductor: the GGUF file {path} is {cause}") from None
    if reader.byte_order == "S":
        raise CheckpointError(f"qinductor: {path} is a GGUF file in another byte order than this machine's")
    entries = {}
    for tensor in reader.tensors:
        name, recorded = tensor.name, reader.get_field(_SHAPE_KEY + tensor.name)
        shape = recorded.contents() if recorded else tensor.shape[::-1].tolist()
        if (
            not isinstance(shape, list)
            or not all(type(n) is int for n in shape)
            or math.prod(shape) != tensor.n_elements
        ):
            raise CheckpointError(
                f"qinductor: {path}: {name} has {tensor.n_elements} values, and the shape {shape}"
            )
        data = Entry(path, stamp, torch.uint8, (tensor.n_bytes,), tensor.data_offset)
        entries[name] = entry(name, tensor.tensor_type.name, tuple(shape), data)
    return entries, {}


def entry(name: str, kind: str, shape: tuple[int, ...], data: Entry) -> Entry:
    """For the bytes of a tensor in one of GGUF's types."""
    if kind in _PLAIN:
        return replace(data, dtype=_PLAIN[kind], shape=shape)
    if kind not in TYPES:
        return replace(data, foreign=(f"GGUF's {kind}", shape))
    place = data.path, data.stamp
    if (
        len(shape) == 2
        and all(shape)
        and shape[1] % TYPES[kind].block.columns == 0
        and name.endswith("weight")
    ):
        return Blocks(*place, torch.uint8, (shape[0], data.nbytes // shape[0]), 0, kind=kind, data=data)
    return _Decoded(*place, torch.float32, shape, 0, kind=kind, data=data)
