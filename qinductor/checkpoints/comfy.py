"""How ComfyUI's files describe a layer, and our own format for the layouts that ComfyUI lacks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qinductor import layouts
from qinductor.checkpoints.container import Entry, parse_object
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.serialized import FLOATS, SerializedLayer
from qinductor.layouts.swizzle import swizzled_shape
from qinductor.layouts.weight import OWN_FORMAT, OWN_VERSION, QuantizedWeight, text_as_tensor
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
}
FORMATS = tuple(_TENSORS)
FP8_FORMATS = {torch.float8_e4m3fn: FORMATS[0], torch.float8_e5m2: FORMATS[1]}
HEADER_KEY, MARKER, LEGACY_FLAG = "_quantization_metadata", "comfy_quant", "scaled_fp8"
LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}

WEIGHT_ONLY = "full_precision_matrix_mult"
# Our own field. ComfyUI ignores it, and scales an FP8 input by `input_scale`, or else by 1.
_RECALCULATED = "recalculate_input_scale"
_MAX_MARKER_BYTES = 1 << 16
_WRITTEN_KEYS = {
    *("format", "orig_shape", "convrot", "convrot_groupsize", "group_size", "linear_dtype"),
    *(WEIGHT_ONLY, _RECALCULATED),
}


def header_descriptions(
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


def read_marker(entry: Entry) -> Any:
    if entry.dtype != torch.uint8 or entry.nbytes > _MAX_MARKER_BYTES:
        raise UnsupportedLayout(f"its {MARKER} is not a short JSON text")
    text = bytes(entry.load().flatten().tolist())
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UnsupportedLayout(f"its {MARKER} is not valid JSON") from None


def is_ours(description: Any) -> bool:
    """Whether ``write`` made a description. ComfyUI's own have no ``orig_shape``."""
    if not isinstance(description, dict):
        return False
    is_like = "orig_shape" in description and description.keys() <= _WRITTEN_KEYS
    return description.get("format") == OWN_FORMAT or (is_like and description.get("format") in FORMATS)


def tensor_names(description: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tensors that a layer so described needs, and those that it may have."""
    given = description if isinstance(description, dict) else {}
    needed, optional = _TENSORS.get(str(given.get("format")), ((), ()))
    if given.get("format") == OWN_FORMAT and isinstance(given.get("parts"), list):
        needed = tuple(map(_own_name, given["parts"]))
    return ("weight", MARKER, *needed), optional


def implied_description(entries: Mapping[str, Entry], legacy_flag: Entry | None) -> dict[str, Any]:
    """For a layer that the file does not describe, what its tensors leave no doubt about."""
    weight, scale = entries["weight"], entries.get("weight_scale")
    # ComfyUI runs such a layer in float, unless the file is a legacy one.
    recalculated = legacy_flag is None and "input_scale" not in entries
    if weight.dtype in FP8_FORMATS and scale is None:
        return unscaled_description(weight.dtype, has_input_scale="input_scale" in entries)
    if scale is not None and scale.dtype in FLOATS:
        weight_only = legacy_flag is not None and legacy_flag.shape == (2,)
        if weight.dtype in FP8_FORMATS:
            return {
                "format": FP8_FORMATS[weight.dtype],
                WEIGHT_ONLY: weight_only,
                _RECALCULATED: recalculated,
            }
        if weight.dtype == torch.int8 and scale.shape[1:] in ((), (1,)) and len(scale.shape) != 1:
            return {"format": "int8_tensorwise"}
    elif scale is not None and "weight_scale_2" in entries and len(weight.shape) == 2:
        n, groups = weight.shape[0], weight.shape[1] // 8
        modelopt, comfy = (
            scale.shape == (n, groups),
            scale.shape == swizzled_shape(n, groups) and n == round_up(n, 16),
        )
        if modelopt and comfy:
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
    if name not in FORMATS:
        raise UnsupportedLayout(f"its format {name!r} is unknown. The formats are {', '.join(FORMATS)}")
    if name in FP8_FORMATS.values():  # ComfyUI calls every legacy layer e4m3, and may have saved it so
        name = FP8_FORMATS.get(saved.tensors["weight"].dtype, name)
    if "num_experts" in saved.description:
        raise UnsupportedLayout("banks of experts are not supported")
    layout, shape, parts = layouts.named(name).read(saved)
    activations = (
        "static" if name in FP8_FORMATS.values() and not saved.setting(_RECALCULATED, False) else "dynamic"
    )
    return QuantizedWeight(
        layout, shape, parts, activations="float" if saved.setting(WEIGHT_ONLY, False) else activations
    )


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
    if saved.shape not in (None, weight.shape):
        raise UnsupportedLayout(
            f"its weight has the shape {list(weight.shape)}, and must have {list(saved.shape or ())}"
        )
    rank = saved.tensors["weight_up"].numel() // n if "weight_up" in saved.tensors else 0
    optional = {"input_scale": [1], "smoothing": [k], "up": [n, rank], "down": [rank, k]}
    types: dict[str, Any] = {
        name: (shape, [dtype]) for name, (shape, dtype) in weight.layout.part_types(n, k).items()
    }
    types |= {name: (shape, FLOATS) for name, shape in optional.items() if name in weight.parts}
    parts = {name: saved.take(_own_name(name), dtypes, shape) for name, (shape, dtypes) in types.items()}
    return QuantizedWeight(weight.layout, weight.shape, parts, weight.order, weight.activations)


def _fault_of(weight: QuantizedWeight) -> str | None:
    shape, order, layout = weight.shape, weight.order, weight.layout
    if len(shape) < 2 or not all(type(size) is int and size > 0 for size in shape):
        return f"the shape is {list(shape)}"
    if any(type(dim) is not int for dim in order) or sorted(order) != [*range(len(shape))]:
        return f"the order is {list(order)}"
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


def write(weight: QuantizedWeight) -> tuple[dict[str, Tensor], bool]:
    """The layer's tensors, by the names that follow its own, and whether ComfyUI reads them."""
    written = weight.layout.write(weight.parts, *weight.matrix_shape) if weight.order == (0, 1) else None
    if written:
        description, tensors = written
        description["orig_shape"] = weight.shape
        if weight.activations == "float":
            description[WEIGHT_ONLY] = True
        elif weight.activations == "dynamic" and description["format"] in FP8_FORMATS.values():
            description[_RECALCULATED] = True
    else:
        description = json.loads(weight.text)
        tensors = {_own_name(name): part for name, part in weight.parts.items()}
    return {**tensors, MARKER: text_as_tensor(json.dumps(description))}, bool(written)
