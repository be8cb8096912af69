"""A checkpoint as a lazy mapping, in which all the tensors of a quantized layer are one value."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qinductor.checkpoints import comfy, folders, sdnq
from qinductor.checkpoints.container import Entry
from qinductor.layouts import Unfit
from qinductor.layouts import sdnq as sdnq_layout
from qinductor.layouts.filed import FLOATS, Filed
from qinductor.layouts.weight import QuantizedWeight
from qinductor.reporting import CheckpointError

# Beside a weight of any type, one of these means that the weight alone is not the layer's.
_SCALES = (
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_s_rel",
    "input_scale",
    "pre_quant_scale",
)
_SIGNS = (*_SCALES, *comfy.LEGACY_NAMES, comfy.MARKER, f"{sdnq.OLD_PREFIX}scale")
_SDNQ = (*sdnq.TENSORS, *sdnq.QUANTIZED_SCALES)


class Checkpoint(Mapping[str, Tensor | QuantizedWeight]):
    """Only headers are read until a value is asked for, and no file is mapped or kept open."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.files = folders.shards(self.path)
        entries, self.metadata = folders.read_headers(self.files)
        entries = _with_file_names(entries)
        self._described = dict(comfy.header_descriptions(self.metadata, entries))
        self._config = (
            sdnq.find_config(self.path) if any(n.split(".")[-1] == "scale" for n in entries) else None
        )
        flags = [name for name in entries if name.rpartition(".")[2] == comfy.LEGACY_FLAG]
        self._legacy_flags = {name.removesuffix(comfy.LEGACY_FLAG): entries.pop(name) for name in flags}

        # The quantized layers by the name of their weight, each with its tensors by the rest of their names.
        self.layers = {
            f"{stem}weight": {name: entry for name, entry in tensors.items() if _belongs_to_weight(name)}
            for stem, tensors in _by_layer(entries).items()
            if "weight" in tensors and self._is_quantized(f"{stem}weight", tensors)
        }
        taken = {weight.removesuffix("weight") + name for weight, own in self.layers.items() for name in own}
        self.entries = {
            name: entry for name, entry in entries.items() if name in self.layers or name not in taken
        }

    def _is_quantized(self, name: str, tensors: Mapping[str, Entry]) -> bool:
        weight = tensors["weight"]
        if name in self._described or any(sign in tensors for sign in _SIGNS):
            return True
        if "scale" in tensors and len(weight.shape + tensors["scale"].shape) > 2:
            return weight.dtype not in FLOATS or self._config is not None
        return weight.dtype in comfy.FP8_FORMATS and len(weight.shape) == 2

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

    def nbytes(self, name: str) -> int:
        return sum(entry.nbytes for entry in self.layers.get(name, {name: self.entries[name]}).values())

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, device: torch.device | str = "cpu"
    ) -> Tensor | QuantizedWeight:
        """``shape`` is the model's. On the ``meta`` device this only checks, and reads no weight."""
        entry = self.entries[name]
        try:
            if name in self.layers:
                return self._read_layer(name, shape, device)
            if shape not in (None, entry.shape):
                raise Unfit(f"it has the shape {list(entry.shape)}, and the model's has {list(shape or ())}")
        except Unfit as unfit:
            raise self.error(name, unfit) from None
        return entry.load(device)

    def error(self, name: str, cause: object) -> CheckpointError:
        return CheckpointError(f"qinductor: {self.entries[name].path}: cannot read {name}: {cause}")

    def describe(self, name: str) -> tuple[dict[str, Any], dict[str, Entry]]:
        """A quantized layer's description, and its tensors under today's names."""
        entries = dict(self.layers[name])
        marker = entries.pop(comfy.MARKER, None)
        is_described = marker is not None or name in self._described
        if not is_described and {"scale", f"{sdnq.OLD_PREFIX}scale"} & entries.keys():
            description = {"sdnq": sdnq.describe(name, entries, self._config)}
            return description, {own.removeprefix(sdnq.OLD_PREFIX): entry for own, entry in entries.items()}
        for old, new in comfy.LEGACY_NAMES.items():
            if old in entries and new not in entries:
                entries[new] = entries.pop(old)
        if is_described:
            description = (
                comfy.read_marker(marker) if marker and name not in self._described else self._described[name]
            )
            if not isinstance(description, dict):
                raise Unfit("its description is not a JSON object")
            return {key: value for key, value in description.items() if key != "sdnq"}, entries
        if len(entries) > 1 and (lost := self._described.keys() - self.entries.keys()):
            raise Unfit(
                f"it has no description, and the header describes {min(lost)}, which is not in the file"
            )
        flag = next((flag for prefix, flag in self._legacy_flags.items() if name.startswith(prefix)), None)
        return comfy.implied_description(entries, flag), entries

    def _read_layer(
        self, name: str, shape: tuple[int, ...] | None, device: torch.device | str
    ) -> QuantizedWeight:
        description, entries = self.describe(name)
        if 0 in entries["weight"].shape:
            raise Unfit("its weight is empty")
        tensors = {own: entry.load(device) for own, entry in entries.items()}
        filed = Filed(description.get("sdnq", description), tensors, shape or _recorded_shape(description))
        if "sdnq" in description:
            layout, shape, order, parts = sdnq_layout.read(filed)
            weight = QuantizedWeight(
                layout, shape, parts, order, "float" if filed.setting("weight_only", False) else "dynamic"
            )
        else:
            weight = comfy.read(filed)
        if tensors:
            raise Unfit(f"{weight.layout.name} has no use for its {', '.join(tensors)}")
        return weight


def _by_layer(entries: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    """Tensors below a layer's ``weight`` or its ``sdnq_dequantizer`` count as the layer's."""
    layers: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        stem = re.sub(rf"(\bweight\.|{re.escape(sdnq.OLD_PREFIX)})?[^.]*$", "", name, count=1)
        layers.setdefault(stem, {})[name[len(stem) :]] = entry
    return layers


def _belongs_to_weight(name: str) -> bool:
    """Unknown scales do too, so that they are not passed over."""
    return name in (*_SIGNS, *_SDNQ) or name.startswith(("weight", sdnq.OLD_PREFIX)) or "scale" in name


def _with_file_names(entries: dict[str, Entry]) -> dict[str, Entry]:
    """A quantized model's ``state_dict``, as in ``save_pretrained``, is our own format under other names."""
    for stem in [name.removesuffix("weight_form") for name in entries if name.endswith("weight_form")]:
        if f"{stem}weight_codes" in entries:
            entries[f"{stem}weight"] = entries.pop(f"{stem}weight_codes")
            entries[stem + comfy.MARKER] = entries.pop(f"{stem}weight_form")
    return entries


def _recorded_shape(description: Mapping[str, Any]) -> tuple[int, ...] | None:
    shape = description.get("orig_shape")
    return tuple(shape) if isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape) else None


def read_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Tensor | QuantizedWeight]:
    """A lazy mapping from each name in a checkpoint to a tensor, or to a weight with ``dequantize(dtype)``.

    A layer that cannot be read raises ``CheckpointError`` here, unless all it lacks is the model's shapes.
    """
    checkpoint = Checkpoint(path)
    for name in checkpoint.layers:
        try:
            is_sdnq = "sdnq" in checkpoint.describe(name)[0]
        except Unfit as unfit:
            raise checkpoint.error(name, unfit) from None
        if not is_sdnq:
            checkpoint.read(name, device="meta")
    return checkpoint
