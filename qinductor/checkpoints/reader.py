"""A checkpoint as a lazy mapping, in which all the tensors of a quantized layer are one value."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qinductor.checkpoints import comfy, folders, grouping, scales, sdnq
from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.notes import Notes
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts import sdnq as sdnq_layout
from qinductor.layouts.serialized import SerializedLayer
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules.precision import prefixes_of
from qinductor.reporting import CheckpointError


class Checkpoint(Mapping[str, Tensor | QuantizedWeight]):
    """Only headers and markers are read until a value is asked for, and no file is mapped or kept open."""

    entries: dict[str, Entry]  # by the model's names. A quantized weight has the entry of its codes
    layers: dict[str, grouping.Tensors]  # each quantized weight's tensors, by what follows the layer's name

    def __init__(self, path: folders.Spelled) -> None:
        self.path = folders.located(path)
        self.files, stored, self.metadata = folders.read(self.path)
        self.notes = Notes.read(self.metadata)
        self._own = {name: stored.pop(key) for key, name in self.notes.own.items() if key in stored}
        self._by_layer = grouping.by_layer(stored)
        stored = {stem + leaf: entry for stem, own in self._by_layer.items() for leaf, entry in own.items()}
        self.names = {*stored, *self._own}  # whatever they turn out to be

        # A description that cannot be read is kept as its error, which is raised when the layer is read.
        self._descriptions = {
            name: _checked(description)
            for name, description in comfy.header_descriptions(self.metadata, stored)
        }
        self._lost = min(self._descriptions.keys() - stored.keys(), default=None)
        for stem, tensors in self._by_layer.items():
            if comfy.MARKER in tensors and f"{stem}weight" not in self._descriptions:
                try:
                    self._descriptions[f"{stem}weight"] = _checked(comfy.read_marker(tensors[comfy.MARKER]))
                except UnsupportedLayout as error:
                    self._descriptions[f"{stem}weight"] = error
        self.group({})

    def group(self, in_model: Mapping[str, torch.dtype]) -> None:
        """Find the quantized layers, given the types of a model's tensors under the file's names."""
        saved_by_us = any(map(comfy.is_ours, self._descriptions.values()))
        self.entries, self.layers, self._legacy_flags = {}, {}, {}
        for stem, stored in self._by_layer.items():
            tensors, parts = dict(stored), {}
            description = self._descriptions.get(f"{stem}weight")
            is_own = stem + comfy.LEGACY_FLAG in in_model or comfy.is_ours(description)
            if comfy.LEGACY_FLAG in tensors and not is_own:
                self._legacy_flags[stem] = tensors.pop(comfy.LEGACY_FLAG)
            if "weight" in tensors:
                parts = grouping.parts_of(
                    tensors,
                    description,
                    in_model={
                        leaf: in_model[stem + leaf]
                        for leaf in tensors
                        if stem + leaf in in_model and stem + leaf not in self._own
                    },
                    saved_by_us=saved_by_us,
                    is_sdnq=lambda: self._sdnq is not None,
                )
            if parts:
                self.layers[f"{stem}weight"] = parts
            self.entries |= {
                stem + leaf: x for leaf, x in tensors.items() if leaf == "weight" or leaf not in parts
            }
        self.entries |= self._own

    @cached_property
    def _sdnq(self) -> sdnq.Config | None:
        return sdnq.find_config(self.path)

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

    def tensors(self, name: str) -> grouping.Tensors:
        """All that the file holds of a value."""
        return self.layers.get(name) or {"weight": self.entries[name]}

    def nbytes(self, name: str) -> int:
        return sum(entry.nbytes for entry in self.tensors(name).values())

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, device: torch.device | str = "cpu"
    ) -> Tensor | QuantizedWeight:
        """``shape`` is the model's. On the ``meta`` device this only checks, and reads only scales."""
        entry = self.entries[name]
        try:
            if entry.foreign:
                raise UnsupportedLayout(f"torch has no type for {entry.foreign[0]} {list(entry.foreign[1])}")
            if name in self.layers:
                return self._read_layer(name, shape, device)
            if shape not in (None, entry.shape):
                raise UnsupportedLayout(
                    f"it has the shape {list(entry.shape)}, and the model's has {list(shape or ())}"
                )
        except UnsupportedLayout as error:
            raise self.error(name, error) from None
        return entry.load(device)

    def error(self, name: str, cause: object) -> CheckpointError:
        return CheckpointError(f"qinductor: {self.entries[name].path}: cannot read {name}: {cause}")

    def describe(self, name: str) -> tuple[dict[str, Any], dict[str, Entry]]:
        """A quantized layer's description, and its tensors under today's names."""
        entries = dict(self.layers[name])
        entries.pop(comfy.MARKER, None)
        description = self._descriptions.get(name)
        if isinstance(description, UnsupportedLayout):
            raise description
        if description is None and {"scale", f"{sdnq.OLD_PREFIX}scale"} & entries.keys():
            description = {"sdnq": sdnq.describe(name, entries, self._sdnq)}
            return description, {own.removeprefix(sdnq.OLD_PREFIX): entry for own, entry in entries.items()}
        for old, new in comfy.LEGACY_NAMES.items():
            if old in entries and new not in entries:
                entries[new] = entries.pop(old)
        if description is not None:
            return description, entries
        if len(entries) > 1 and self._lost:
            raise UnsupportedLayout(
                f"it has no description, and the header describes {self._lost}, which is not in the file"
            )
        flags = self._legacy_flags
        flag = next((flags[stem] for stem in prefixes_of(name) if stem in flags), None)
        return comfy.implied_description(entries, flag), entries

    def _read_layer(
        self, name: str, shape: tuple[int, ...] | None, device: torch.device | str
    ) -> QuantizedWeight:
        description, entries = self.describe(name)
        if 0 in entries["weight"].shape:
            raise UnsupportedLayout("its weight is empty")
        only_checks = torch.device(device).type == "meta"
        tensors = {
            own: entry.load("cpu" if only_checks and own != "weight" else device)
            for own, entry in entries.items()
        }
        saved = SerializedLayer(
            description.get("sdnq", description), tensors, shape or _recorded_shape(description)
        )
        if "sdnq" in description:
            layout, shape, order, parts = sdnq_layout.read(saved)
            weight = QuantizedWeight(
                layout,
                shape,
                parts,
                order,
                "float" if saved.setting("weight_only", False) else "dynamic",
            )
        else:
            weight = comfy.read(saved)
        if tensors:
            raise UnsupportedLayout(f"{weight.layout.name} has no use for its {', '.join(tensors)}")
        scales.check(weight)
        return weight.to(device)


def _checked(description: Any) -> dict[str, Any] | UnsupportedLayout:
    if not isinstance(description, dict):
        return UnsupportedLayout("its description is not a JSON object")
    return {key: value for key, value in description.items() if key != "sdnq"}


def _recorded_shape(description: Mapping[str, Any]) -> tuple[int, ...] | None:
    shape = description.get("orig_shape")
    return tuple(shape) if isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape) else None


def read_checkpoint(path: folders.Spelled) -> Mapping[str, Tensor | QuantizedWeight]:
    """A lazy mapping from each name in a checkpoint to a tensor, or to a weight with ``dequantize(dtype)``.

    A layer that cannot be read raises ``CheckpointError`` here, unless all it lacks is the model's shapes.
    """
    checkpoint = Checkpoint(path)
    for name in checkpoint.layers:
        try:
            is_sdnq = "sdnq" in checkpoint.describe(name)[0]
        except UnsupportedLayout as error:
            raise checkpoint.error(name, error) from None
        if not is_sdnq:
            checkpoint.read(name, device="meta")
    return checkpoint
