"""A checkpoint as a lazy mapping, in which all the tensors of a quantized layer are one value."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from qinductor.checkpoints import folders, grouping, scales
from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.formats.base import REGISTRY
from qinductor.checkpoints.notes import Notes
from qinductor.layouts import gguf
from qinductor.layouts.serialized import SerializedLayer, UnsupportedLayout
from qinductor.layouts.weight import QuantizedWeight
from qinductor.reporting import CheckpointError


class Checkpoint(Mapping[str, Tensor | QuantizedWeight]):
    """Only headers and markers are read until a value is asked for, and no file is mapped or kept open."""

    entries: dict[str, Entry]  # by the model's names. A quantized weight has the entry of its codes
    layers: dict[str, grouping.Layer]  # the quantized weights

    def __init__(self, path: folders.Spelled, contents: folders.Contents | None = None) -> None:
        self.path = Path(os.fsdecode(path)) if contents else folders.located(path)
        self.files, stored, self.metadata = contents or folders.read(self.path)
        self.notes = Notes.read(self.metadata)
        self._own = {name: stored.pop(key) for key, name in self.notes.own.items() if key in stored}
        self._by_layer = grouping.by_layer(stored)
        self._formats = [kind(self.path, self.metadata, self._by_layer) for kind in REGISTRY]
        # Of all tensors, whatever they turn out to be.
        self.names = {*self._own, *(stem + leaf for stem, own in self._by_layer.items() for leaf in own)}
        self.group({})

    def group(self, in_model: Mapping[str, torch.dtype]) -> None:
        """Find the quantized layers, given the types of a model's tensors under the file's names."""
        in_model = {name: dtype for name, dtype in in_model.items() if name not in self._own}
        self.entries, self.layers = {}, {}
        for stem, stored in self._by_layer.items():
            tensors = dict(stored)
            own = {leaf: in_model[stem + leaf] for leaf in stored if stem + leaf in in_model}
            if layer := grouping.quantized_layer(self._formats, stem, tensors, own):
                self.layers[f"{stem}weight"] = layer
                for leaf in layer.parts.keys() - {"weight"}:
                    del tensors[leaf]
            self.entries |= {stem + leaf: entry for leaf, entry in tensors.items()}
        self.entries |= self._own

    def __getitem__(self, name: str) -> Tensor | QuantizedWeight:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __repr__(self) -> str:
        return f"<checkpoint {self.path}: {len(self)} tensors, {len(self.layers)} of them quantized>"

    def stored(self, name: str) -> list[Entry]:
        """All that the file holds of a value."""
        return [*self.layers[name].parts.values()] if name in self.layers else [self.entries[name]]

    def nbytes(self, name: str) -> int:
        return sum(entry.nbytes for entry in self.stored(name))

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, device: torch.device | str = "cpu"
    ) -> Tensor | QuantizedWeight:
        """``shape`` is the model's. On the ``meta`` device this only checks, and reads only scales."""
        entry = self.entries[name]
        try:
            if entry.foreign:
                raise UnsupportedLayout(f"torch has no type for {entry.foreign[0]} {list(entry.foreign[1])}")
            if name in self.layers:
                return _read_layer(name, self.layers[name], shape, device)
            if shape not in (None, entry.shape):
                raise UnsupportedLayout(
                    f"it has the shape {list(entry.shape)}, and the model's has {list(shape or ())}"
                )
        except UnsupportedLayout as error:
            raise self.error(name, error) from None
        return entry.load(device)

    def refuse_unknown_blocks(self) -> None:
        """Only a safetensors file can pass on bytes that nobody can read."""
        for name, entry in self.entries.items():
            if entry.foreign and entry.foreign[0].startswith("GGUF"):
                raise self.error(name, f"{entry.foreign[0]} is not among the types {', '.join(gguf.TYPES)}")

    def error(self, name: str, cause: object) -> CheckpointError:
        return CheckpointError(f"qinductor: {self.entries[name].path}: cannot read {name}: {cause}")


def _read_layer(
    name: str, layer: grouping.Layer, shape: tuple[int, ...] | None, device: torch.device | str
) -> QuantizedWeight:
    description, entries = layer.format.describe(name, layer.parts)
    if 0 in entries["weight"].shape:
        raise UnsupportedLayout("its weight is empty")
    for_scales = "cpu" if torch.device(device).type == "meta" else device
    tensors = {leaf: x.load(device if leaf == "weight" else for_scales) for leaf, x in entries.items()}
    weight = layer.format.read(SerializedLayer(description, tensors, shape))
    if tensors:
        raise UnsupportedLayout(f"{weight.layout.name} has no use for its {', '.join(tensors)}")
    scales.check(weight)
    return weight.to(device)


def read_checkpoint(path: folders.Spelled) -> Mapping[str, Tensor | QuantizedWeight]:
    """A lazy mapping from each name in a checkpoint to a tensor, or to a weight with ``dequantize(dtype)``.

    A layer that cannot be read raises ``CheckpointError`` here, unless all it lacks is the model's shapes.
    """
    checkpoint = Checkpoint(path)
    checkpoint.refuse_unknown_blocks()
    for name, layer in checkpoint.layers.items():
        try:
            layer.format.describe(name, layer.parts)
        except UnsupportedLayout as error:
            raise checkpoint.error(name, error) from None
        if not layer.format.needs_model:
            checkpoint.read(name, device="meta")
    return checkpoint
