"""How ComfyUI's files describe a layer, and our own format for the layouts that ComfyUI lacks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qinductor import layouts
from qinductor.checkpoints.container import Entry, parse_object
from qinductor.checkpoints.formats.base import Format, Tensors, is_like_a_part, register
from qinductor.layouts import UnsupportedLayout, blocks
from qinductor.layouts.base import Written
from qinductor.layouts.serialized import FLOATS, SerializedLayer, swizzled_shape
from qinductor.layouts.weight import OWN_FORMAT, OWN_VERSION, QuantizedWeight, text_as_tensor
from qinductor.modules.precision import prefixes_of
from qinductor.ops.packing import round_up
from qinductor.reporting import CheckpointError

# For each format, the tensors that a layer needs beside `weight`, and those that it may have.
_TENSORS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "float8_e4m3fn": (("weight_scale",), ("input_scale",)),
    "float8_e5m2": (("weight_scale",), ("input_scale",)),
    "mxfp8": (("weight_scale",), ("input_scale",)),
    "nvfp4": (("weight_scale", "weight_scale_2"), ("input_scale", "pre_quant_scale")),
    "int8_tensorwise": (("weight_scale",), ()),
    "convrot_w4a4": (("weight_scale",), ()),
    "asym_w4a8_int8": (("weight_s_rel", "weight_s_channel"), ("weight_codebook", "weight_correction")),
    "w6a8_int8": (("weight_s_rel", "weight_s_channel"), ("weight_correction",)),
}
FORMATS = tuple(_TENSORS)
FP8_FORMATS = {torch.float8_e4m3fn: FORMATS[0], torch.float8_e5m2: FORMATS[1]}
HEADER_KEY, MARKER, LEGACY_FLAG = "_quantization_metadata", "comfy_quant", "scaled_fp8"
FORM = "weight_form"  # the marker's name in a quantized model's `state_dict`
_SCALES = ("weight_scale", "weight_scale_2", "weight_s_rel", "pre_quant_scale")
_LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}

WEIGHT_ONLY = "full_precision_matrix_mult"
# Our own field. ComfyUI ignores it, and scales an FP8 input by `input_scale`, or else by 1.
_RECALCULATED = "recalculate_input_scale"
_MAX_MARKER_BYTES = 1 << 16
_WRITTEN_KEYS = {
    *("format", "orig_shape", "convrot", "convrot_groupsize", "group_size", "linear_dtype"),
    *(WEIGHT_ONLY, _RECALCULATED),
}


@register
@dataclass
class Comfy(Format):
    """A layer's description is in the header, or else in its marker, or else implied by its tensors."""

    signs = (MARKER, *_SCALES, blocks.SCALES, "scale_weight")
    others = ("input_scale", "scale_input")
    is_fallback = True

    def __post_init__(self) -> None:
        entries = {stem + leaf: x for stem, tensors in self.layers.items() for leaf, x in tensors.items()}
        # A description that cannot be read is kept as its error, which is raised when the layer is read.
        self._descriptions = {name: _checked(x) for name, x in _header_descriptions(self.metadata, entries)}
        self._lost = min(self._descriptions.keys() - entries.keys(), default=None)
        for stem, tensors in self.layers.items():
            if MARKER in tensors and f"{stem}weight" not in self._descriptions:
                self._descriptions[f"{stem}weight"] = _read_marker(tensors[MARKER])
        self._saved_by_us = any(map(_is_ours, self._descriptions.values()))
        self._legacy_flags: dict[str, Entry] = {}

    @staticmethod
    def rename(tensors: Tensors) -> None:
        """A quantized model's ``state_dict``, as in ``save_pretrained``, is our format under other names."""
        form, weight = tensors.get(FORM), tensors.get("weight")
        if form and "weight_codes" in tensors:
            tensors["weight"], tensors[MARKER] = tensors.pop("weight_codes"), tensors.pop(FORM)
        elif form and form.dtype == torch.uint8 and not (weight and weight.nbytes):
            # A file that holds shared tensors once has a tied layer's parts under the other layer's name.
            del tensors[FORM]
            tensors.pop("weight", None)

    def listed_parts(self, stem: str, tensors: Tensors, own: Mapping[str, torch.dtype]) -> Tensors | None:
        description = self._descriptions.get(f"{stem}weight")
        self._legacy_flags.pop(stem, None)
        if LEGACY_FLAG in tensors and LEGACY_FLAG not in own and not _is_ours(description):
            self._legacy_flags[stem] = tensors.pop(LEGACY_FLAG)
        if "weight" not in tensors:
            return None
        if description is None:
            return {} if tensors["weight"].is_float and self._saved_by_us else None
        needed, optional = _tensor_names(description)
        if _is_ours(description):  # we write nothing that the format has no use for
            extra = [x for x in tensors if x in optional and x not in own and _is_as_we_write(x, tensors[x])]
        else:
            extra = [x for x in tensors if x in optional or (x not in own and is_like_a_part(x))]
        return {leaf: entry for leaf, entry in tensors.items() if leaf in needed or leaf in extra}

    def essential(self, codes: Entry) -> tuple[str, ...]:
        return self.signs + self.others if codes.dtype in FP8_FORMATS else self.signs

    def recognizes(self, parts: Tensors) -> bool:
        weight = parts["weight"]
        has_input_scale = not weight.is_float and any(leaf in parts for leaf in self.others)
        is_cast = weight.dtype in FP8_FORMATS and len(weight.shape) == 2
        return super().recognizes(parts) or has_input_scale or is_cast

    def describe(self, name: str, parts: Tensors) -> tuple[dict[str, Any], Tensors]:
        entries = {leaf: entry for leaf, entry in parts.items() if leaf != MARKER}
        for old, new in _LEGACY_NAMES.items():
            if old in entries and new not in entries:
                entries[new] = entries.pop(old)
        description = self._descriptions.get(name)
        if isinstance(description, UnsupportedLayout):
            raise description
        if description is not None:
            return description, entries
        if len(entries) > 1 and self._lost:
            raise UnsupportedLayout(
                f"it has no description, and the header describes {self._lost}, which is not in the file"
            )
        flags = (self._legacy_flags[stem] for stem in prefixes_of(name) if stem in self._legacy_flags)
        return _implied_description(entries, next(flags, None)), entries

    def read(self, saved: SerializedLayer) -> QuantizedWeight:
        shape = saved.description.get("orig_shape")
        if not saved.shape and isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape):
            saved = replace(saved, shape=tuple(shape))
        return read(saved)


def _header_descriptions(
    metadata: Sequence[Mapping[str, str]], entries: Mapping[str, Entry]
) -> Iterator[tuple[str, Any]]:
    """Each listed layer's weight and description. Either name may have a prefix that the other lacks."""
    by_ending: dict[str, list[str]] = {}
    for name, entry in entries.items():
        for ending in _endings(name) if name.endswith("weight") and entry.dtype not in FLOATS else ():
            by_ending.setdefault(ending, []).append(name)
    for text in dict.fromkeys(own[HEADER_KEY] for own in metadata if HEADER_KEY in own):
        layers = parse_object(text, HEADER_KEY).get("layers")
        if not isinstance(layers, dict):
            raise CheckpointError(f"qinductor: {HEADER_KEY} lists no layers")
        for layer, description in layers.items():
            name = f"{layer}.weight"
            shorter = [ending for ending in _endings(name) if ending in entries]
            found = [name] if name in entries else by_ending.get(name) or shorter[:1]
            if len(found) > 1:
                raise CheckpointError(f"qinductor: {layer} in {HEADER_KEY} could be {' or '.join(found[:4])}")
            yield found[0] if found else name, description


def _endings(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[start:]) for start in range(len(words) - 1)]


def _read_marker(entry: Entry) -> dict[str, Any] | UnsupportedLayout:
    if entry.dtype != torch.uint8 or entry.nbytes > _MAX_MARKER_BYTES:
        return UnsupportedLayout(f"its {MARKER} is not a short JSON text")
    text = bytes(entry.load().flatten().tolist())
    try:
        return _checked(json.loads(text))
    except (ValueError, RecursionError):
        return UnsupportedLayout(f"its {MARKER} is not valid JSON")


def _checked(given: Any) -> dict[str, Any] | UnsupportedLayout:
    return given if isinstance(given, dict) else UnsupportedLayout("its description is not a JSON object")


def _is_as_we_write(leaf: str, entry: Entry) -> bool:
    if leaf == "input_scale":
        return (entry.shape, entry.dtype) == ((), torch.float32)
    return leaf != "pre_quant_scale" or len(entry.shape) == 1


def _is_ours(description: Any) -> bool:
    """Whether ``write`` made a description. ComfyUI's own have no ``orig_shape``."""
    if not isinstance(description, dict):
        return False
    is_like = "orig_shape" in description and description.keys() <= _WRITTEN_KEYS
    return description.get("format") == OWN_FORMAT or (is_like and description.get("format") in FORMATS)


def _tensor_names(description: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tensors that a layer so described needs, and those that it may have."""
    given = description if isinstance(description, dict) else {}
    needed, optional = _TENSORS.get(str(given.get("format")), ((), ()))
    if given.get("format") == OWN_FORMAT and isinstance(given.get("parts"), list):
        needed = tuple(map(_own_name, given["parts"]))
    return ("weight", MARKER, *needed), optional


def _implied_description(entries: Tensors, legacy_flag: Entry | None) -> dict[str, Any]:
    """For a layer that the file does not describe, what its tensors leave no doubt about."""
    weight, scale = entries["weight"], entries.get("weight_scale")
    # ComfyUI runs such a layer in float, unless the file is a legacy one.
    recalculated = legacy_flag is None and "input_scale" not in entries
    if weight.dtype == torch.float8_e4m3fn and blocks.SCALES in entries:
        return {"format": blocks.FP8_BLOCK.name}
    if weight.dtype in FP8_FORMATS and scale is None:
        return unscaled_description(weight.dtype, has_input_scale="input_scale" in entries)
    if scale is not None and scale.dtype in FLOATS:
        if name := FP8_FORMATS.get(weight.dtype):
            weight_only = legacy_flag is not None and legacy_flag.shape == (2,)
            return {"format": name, WEIGHT_ONLY: weight_only, _RECALCULATED: recalculated}
        if weight.dtype == torch.int8 and scale.shape[1:] in ((), (1,)) and len(scale.shape) != 1:
            return {"format": "int8_tensorwise"}
    elif scale is not None and "weight_scale_2" in entries and len(weight.shape) == 2:
        n, groups = weight.shape[0], weight.shape[1] // 8
        modelopt = scale.shape == (n, groups)
        if modelopt and scale.shape == swizzled_shape(n, groups) and n == round_up(n, 16):
            raise UnsupportedLayout(
                "it is nvfp4 without a description, and its shapes fit both ComfyUI's layout and ModelOpt's"
            )
        return {"format": "nvfp4", "modelopt": modelopt}
    others = ", ".join(name for name in entries if name != "weight") or "no scale"
    raise UnsupportedLayout(
        f"it has no description, and a weight of {weight.dtype} with {others} tells no format"
    )


def unscaled_description(dtype: torch.dtype, *, has_input_scale: bool) -> dict[str, Any]:
    """Of a weight that was merely cast to FP8."""
    return {"format": FP8_FORMATS[dtype], "unscaled": True, _RECALCULATED: not has_input_scale}


def read(saved: SerializedLayer) -> QuantizedWeight:
    name = saved.description.get("format")
    if name == OWN_FORMAT:
        return _read_own(saved)
    if name not in FORMATS and not (name == blocks.FP8_BLOCK.name and blocks.SCALES in saved.tensors):
        raise UnsupportedLayout(f"its format {name!r} is unknown. The formats are {', '.join(FORMATS)}")
    if name in FP8_FORMATS.values():  # ComfyUI calls every legacy layer e4m3, and may have saved it so
        name = FP8_FORMATS.get(saved.tensors["weight"].dtype, name)
    if "num_experts" in saved.description:
        return _read_bank(saved)
    layout, shape, parts = layouts.named(name).read(saved)
    is_static = name in FP8_FORMATS.values() and not saved.setting(_RECALCULATED, False)
    activations = "float" if saved.setting(WEIGHT_ONLY, False) else "static" if is_static else "dynamic"
    return QuantizedWeight(layout, shape, parts, activations=activations)


def _read_bank(saved: SerializedLayer) -> QuantizedWeight:
    """Each tensor has a dimension for the experts in front, unless it is one number or table for all."""
    count, tensors = saved.setting("num_experts", 0), dict(saved.tensors)
    if tensors["weight"].dim() != 3 or len(tensors["weight"]) != count:
        raise UnsupportedLayout(f"its weight is {list(tensors['weight'].shape)}, and not for {count} experts")
    description = {key: value for key, value in saved.description.items() if key != "num_experts"}
    experts = []
    for at in range(count):
        own = {name: x[at] if x.shape[:1] == (count,) else x for name, x in tensors.items()}
        experts.append(read(SerializedLayer(description, own, saved.shape and saved.shape[-2:])))
    for name in tensors.keys() - own.keys():
        del saved.tensors[name]
    bank = replace(
        QuantizedWeight.joined(experts), shape=(count, *experts[0].shape), order=(0, 1, 2), bank=True
    )
    saved.check_shape(bank.shape)
    return bank


def _read_own(saved: SerializedLayer) -> QuantizedWeight:
    form = saved.description
    if type(version := form.get("version")) is int and version > OWN_VERSION:
        raise UnsupportedLayout(f"it was saved by a newer qinductor, in format version {version}")
    try:
        weight = QuantizedWeight.parse(json.dumps(form), [None] * len(form["parts"]))
        fault = _fault_of(weight) if version == OWN_VERSION else f"the version is {version!r}"
    except (KeyError, TypeError, IndexError, ValueError, OverflowError) as error:
        fault = repr(error)
    if fault:
        raise UnsupportedLayout(f"its description is damaged ({fault})")
    n, k = weight.matrix_shape
    saved.check_shape(weight.shape)
    rank = saved.tensors["weight_up"].numel() // n if "weight_up" in saved.tensors else 0
    optional = {"input_scale": [1], "smoothing": [k], "up": [n, rank], "down": [rank, k]}
    types: dict[str, Any] = {
        name: (shape, [dtype]) for name, (shape, dtype) in weight.layout.part_types(n, k).items()
    }
    types |= {name: (shape, FLOATS) for name, shape in optional.items() if name in weight.parts}
    parts = {name: saved.take(_own_name(name), dtypes, shape) for name, (shape, dtypes) in types.items()}
    return replace(weight, parts=parts)


def _fault_of(weight: QuantizedWeight) -> str | None:
    shape, order, layout = weight.shape, weight.order, weight.layout
    if len(shape) < 2 or not all(type(size) is int and size > 0 for size in shape):
        return f"the shape is {list(shape)}"
    if any(type(dim) is not int for dim in order) or sorted(order) != [*range(len(shape))]:
        return f"the order is {list(order)}"
    if weight.bank and len(shape) != 3:
        return f"a bank has the shape {list(shape)}"
    if weight.matrix_shape[1] % layout.rotation:
        return f"a rotation of {layout.rotation} does not divide a row"
    is_fp8 = layout.codes.bits == 8 and layout.codes.mantissa > 0
    if weight.activations not in ("dynamic", "float", *["static"] * is_fp8):
        return f"activations is {weight.activations!r}"
    needed = layout.part_types(*weight.matrix_shape).keys()
    extra = weight.parts.keys() - needed - {"input_scale", "smoothing"}
    if not needed <= weight.parts.keys() or extra not in (set(), {"up", "down"}):
        return f"the parts are {list(weight.parts)}"
    return None


def _own_name(part: str) -> str:
    return "weight" if part == "codes" else f"weight_{part}"


def as_comfyui_reads(weight: QuantizedWeight) -> Written | None:
    return weight.layout.write(weight.parts, *weight.matrix_shape) if weight.order == (0, 1) else None


def write(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors of a file for the weight of this name, in our own format if ComfyUI has none."""
    if written := as_comfyui_reads(weight):
        description, tensors = written
        description["orig_shape"] = weight.shape
        if weight.activations == "float":
            description[WEIGHT_ONLY] = True
        elif weight.activations == "dynamic" and description["format"] in FP8_FORMATS.values():
            description[_RECALCULATED] = True
    else:
        description = json.loads(weight.text)
        tensors = {_own_name(own): part for own, part in weight.parts.items()}
    tensors[MARKER] = text_as_tensor(json.dumps(description))
    return {name.removesuffix("weight") + leaf: tensor for leaf, tensor in tensors.items()}
