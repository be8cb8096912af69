"""The safetensors container.

The safetensors package can neither read part of a tensor without mapping the file, which crashes on Windows
with large ones, nor write a file that is not wholly in memory.
"""

import ctypes
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from qinductor.reporting import CheckpointError

MAX_HEADER_BYTES = 100_000_000
LIMIT = f"{MAX_HEADER_BYTES // 10**6} MB"
_CHUNK_BYTES = 32 << 20

_DTYPES = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_FIELDS = ("dtype", "shape", "data_offsets")
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`, or download the file itself",
    b"PK\x03\x04": "a zip archive, as torch.save writes. Its pickle is not opened, since it can run code",
    **{
        bytes([0x80, protocol]): "a pickle. Pickles are not opened, since they can run code"
        for protocol in range(2, 6)
    },
    b"<": "a web page",
    b'{"': "a JSON text",
    b"\x1f\x8b": "a gzip archive",
    b"\0\x05\x16\x07": "macOS's record of another file's attributes",
}


@dataclass(frozen=True)
class Entry:
    """A tensor in a file."""

    path: Path
    stamp: tuple[int, ...]  # of the file when its header was read
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    # The header's type and shape, if torch has none like them. The entry then stands for the bytes.
    foreign: tuple[str, tuple[int, ...]] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        """Whether its type is one that models compute in, and so not one of codes."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        """On the ``meta`` device nothing is read."""
        if self.foreign:
            kind, shape = self.foreign
            raise CheckpointError(f"qinductor: {self.path}: torch has no type for {kind} {list(shape)}")
        if torch.device(device).type == "meta":
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if stamp_of(file) != self.stamp or file.readinto(_memory(tensor)) != self.nbytes:
                raise CheckpointError(f"qinductor: {self.path} has changed since it was opened")
        return tensor.to(device)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset).load()

    def chunks(self) -> Iterator[Tensor]:
        raw = replace(self, dtype=torch.uint8, shape=(self.nbytes,), foreign=None)
        return (raw[start : start + _CHUNK_BYTES] for start in range(0, self.nbytes, _CHUNK_BYTES))


Planned = Mapping[str, Tensor | Entry]  # of which only the shapes and types count


def _memory(tensor: Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def stamp_of(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"qinductor: {what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"qinductor: {what} is not a JSON object")
    return parsed


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors and the metadata of a file that is whole."""
    with path.open("rb") as file:
        stamp, start = stamp_of(file), file.read(32)
        length = int.from_bytes(start[:8], "little")
        if start[8:].lstrip()[:1] not in (b"{", b"") or length > MAX_HEADER_BYTES:
            for magic, kind in _LOOKALIKES.items():
                if start.startswith(magic):
                    raise CheckpointError(f"qinductor: {path} is not a safetensors file but {kind}.")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"qinductor: {path} claims a header of {length} bytes, and the limit is {LIMIT}. "
                "It may not be a safetensors file."
            )
        if 8 + length > stamp[0]:
            raise CheckpointError(f"qinductor: {path} is cut off within its header, at {stamp[0]} bytes")
        file.seek(8)
        header = parse_object(file.read(length), f"the header of {path}")
    metadata, entries = header.pop("__metadata__", None) or {}, {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"qinductor: the metadata of {path} is not a JSON object")
    for name, fields in header.items():
        try:
            entries[name] = _entry(fields, path, stamp, 8 + length)
        except (KeyError, TypeError, ValueError):
            raise CheckpointError(
                f"qinductor: {path}: {name} has an unknown type or a wrong size: {fields!s:.200}"
            ) from None
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if entry.offset < end:
            raise CheckpointError(f"qinductor: {path}: {name} overlaps another tensor")
        end = entry.offset + entry.nbytes
    if end > stamp[0]:
        raise CheckpointError(
            f"qinductor: {path} is cut off: it has {stamp[0]} of {end} bytes. Download it again."
        )
    return entries, {key: x if isinstance(x, str) else json.dumps(x) for key, x in metadata.items()}


def _entry(fields: Any, path: Path, stamp: tuple[int, ...], start: int) -> Entry:
    listed = fields if isinstance(fields, list) else [fields[key] for key in _FIELDS]
    kind, (*sizes,), (first, last) = listed
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*sizes, first, last)):
        raise ValueError(fields)
    if math.prod(sizes) * (_NARROW_BITS.get(kind) or _DTYPES[kind].itemsize * 8) != (last - first) * 8:
        raise ValueError(fields)
    if kind == "F4" and sizes[-1] % 2 == 0:  # torch counts pairs
        sizes[-1] //= 2
    elif kind in _NARROW_BITS:
        return Entry(path, stamp, torch.uint8, (last - first,), start + first, (kind, tuple(sizes)))
    return Entry(path, stamp, _DTYPES[kind], tuple(sizes), start + first)


def _type_and_shape(name: str, like: Tensor | Entry) -> tuple[str, tuple[int, ...]]:
    if isinstance(like, Entry) and like.foreign:
        return like.foreign
    kind, shape = _DTYPE_NAMES.get(like.dtype), tuple(like.shape)
    if kind is None or (kind == "F4" and not shape):
        raise CheckpointError(f"qinductor: {name} is {like.dtype}, which safetensors cannot hold")
    return kind, (*shape[:-1], shape[-1] * 2) if kind == "F4" else shape


def write(
    path: Path, planned: Planned, metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor | Entry]]
) -> None:
    """Write the ``tensors``, which are the planned ones in any order.

    ``path`` is replaced only once the file is whole. No existing file is written to, so other links to it and
    tensors that map it keep their values.
    """
    header, places = _header(planned, metadata)
    partial = path.with_name(f".qinductor-{secrets.token_hex(8)}.partial")
    file = partial.open("xb")
    try:
        with file:
            file.write(header)
            for name, tensor in tensors:
                if tensor.nbytes != planned[name].nbytes:
                    raise CheckpointError(f"qinductor: {name} changed its size while the file was written")
                file.seek(len(header) + places.pop(name))
                _put(file, tensor)
            if places:
                raise CheckpointError(f"qinductor: {min(places)} went away while the file was written")
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        try:
            os.replace(partial, path)
        except PermissionError as error:  # Windows replaces no file that is open, mapped or read-only
            kept = partial.rename(path.with_stem(f"{path.stem}.{secrets.token_hex(4)}"))
            raise CheckpointError(
                f"qinductor: {path} is in use or read-only, so the new file was saved as {kept}"
            ) from error
    finally:
        partial.unlink(missing_ok=True)


def _header(planned: Planned, metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """All that comes before the tensors, and where each one starts after that."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    places, end = {}, 0
    # The widest types come first, so that every tensor is aligned for readers that map the file.
    for name, like in sorted(planned.items(), key=lambda item: -item[1].dtype.itemsize):
        places[name], end = end, end + like.nbytes
        header[name] = dict(zip(_FIELDS, (*_type_and_shape(name, like), [places[name], end]), strict=True))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"qinductor: the header would be over the limit of {LIMIT}")
    return len(text).to_bytes(8, "little") + text, places


def _put(file: BinaryIO, tensor: Tensor | Entry) -> None:
    for chunk in tensor.chunks() if isinstance(tensor, Entry) else [tensor]:
        dense = chunk.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
        file.write(_memory(dense))
