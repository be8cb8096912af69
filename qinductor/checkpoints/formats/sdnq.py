"""SDNQ's files, as sdnq 0.2 writes them and as SD.Next did in mid-2025."""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.folders import read_json
from qinductor.checkpoints.formats.base import Format, Tensors, register
from qinductor.checkpoints.formats.comfy import FP8_FORMATS
from qinductor.layouts import sdnq
from qinductor.layouts.serialized import FLOATS, SerializedLayer, UnsupportedLayout, resized
from qinductor.layouts.weight import QuantizedWeight
from qinductor.ops import packing
from qinductor.ops.packing import ELEMENTS

_OLD_PREFIX = "sdnq_dequantizer."
_TENSORS = ("scale", "zero_point", "svd_up", "svd_down")
_QUANTIZED_SCALES = ("scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")
_CODEBOOKS = ("use_codebook", "use_codebook_scale")
_FLOAT_ELEMENTS = {"float8_e4m3fn": "e4m3", "fp8": "e4m3", "float8_e5m2": "e5m2", "bool": "uint1"}
_MATMULS = (None, "int8", "float8_e4m3fn", "fp8")

# SDNQ packs the flattened weight, a few codes to a few bytes. For each code of a pack, the pieces that make
# it from the lowest bits up: a byte, the first bit in it, and the number of bits.
_Pack = list[list[tuple[int, int, int]]]
_THREE_BIT_ENDS = [[(0, 6, 2), (2, 6, 1)], [(1, 6, 2), (2, 7, 1)]]
_PACKS: dict[int, _Pack] = {
    **{bits: [[(0, bit, bits)] for bit in range(0, 8, bits)] for bits in (1, 2, 4)},
    3: [*([(code % 3, code // 3 * 3, 3)] for code in range(6)), *_THREE_BIT_ENDS],
    5: [
        *([(byte, 0, 5)] for byte in range(5)),
        *([(0, 5, 3), (3, 5, 2)], [(1, 5, 3), (4, 5, 2)], [(2, 5, 3), (4, 7, 1), (3, 7, 1)]),
    ],
    6: [*([(byte, 0, 6)] for byte in range(3)), [(byte, 6, 2) for byte in (2, 1, 0)]],
    7: [*([(byte, 0, 7)] for byte in range(7)), [(byte, 7, 1) for byte in range(6, -1, -1)]],
}
_THREE_BITS_IN_2025: _Pack = [*([(code // 2, code % 2 * 3, 3)] for code in range(6)), *_THREE_BIT_ENDS]


class _ByLayer:
    """A config's lists of layers, each with a value. A config may name every layer, so they are indexed."""

    def __init__(self, lists: Iterable[tuple[Iterable[str], Any]]) -> None:
        self._values: list[Any] = []
        self._exact: dict[str, int] = {}
        self._patterns: list[tuple[re.Pattern[str], int]] = []
        for place, (names, value) in enumerate(lists):
            self._values.append(value)
            for name in names:
                self._exact.setdefault(name, place)
                if name.startswith("."):
                    self._patterns.append((re.compile(re.escape(name[1:])), place))
                elif "*" in name:
                    # A regular expression, in which the star takes anything and a dot before it a dot.
                    pattern = re.sub(r"\.?\*", lambda star: re.escape(star[0][:-1]) + ".*", name)
                    self._patterns.append((re.compile(pattern), place))

    def get(self, weight: str, default: Any) -> Any:
        """The value of the first list that has the weight."""
        places = [self._exact[name] for name in (weight, *weight.split(".")) if name in self._exact]
        places += [place for pattern, place in self._patterns if pattern.match(weight)]
        return self._values[min(places)] if places else default


@register
class Sdnq(Format):
    signs = (f"{_OLD_PREFIX}scale",)
    others = _TENSORS + _QUANTIZED_SCALES
    needs_model = True

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The one beside the file, or an empty one."""
        folder = self.path if self.path.is_dir() else self.path.parent
        for name in (f"{self.path.stem}.quantization_config.json", "quantization_config.json", "config.json"):
            if (folder / name).is_file():
                config = read_json(folder / name)
                config = config.get("quantization_config", config)
                if isinstance(config, dict) and str(config.get("quant_method")).lower() == "sdnq":
                    return config
        return {}

    @cached_property
    def _lists(self) -> tuple[_ByLayer, _ByLayer, _ByLayer]:
        """The layers with settings of their own, those with a type of their own, and the weight-only ones."""
        config = self._config
        return (
            _ByLayer(([name], own) for name, own in (config.get("modules_quant_config") or {}).items()),
            _ByLayer((names, dtype) for dtype, names in (config.get("modules_dtype_dict") or {}).items()),
            _ByLayer([(config.get("modules_to_not_use_matmul") or (), True)]),
        )

    def essential(self, codes: Entry) -> tuple[str, ...]:
        return self.signs if codes.dtype in FP8_FORMATS else self.signs + _TENSORS

    def recognizes(self, parts: Tensors) -> bool:
        """Beside a float weight, only the config tells its ``scale`` from one of the layer's own."""
        weight = parts["weight"]
        has_scale = "scale" in parts and len(weight.shape + parts["scale"].shape) > 2
        return super().recognizes(parts) or (has_scale and (not weight.is_float or bool(self._config)))

    def describe(self, name: str, parts: Tensors) -> tuple[dict[str, Any], Tensors]:
        """Whatever has no specification is refused."""
        old = super().recognizes(parts)
        if not self._config and not old:
            raise UnsupportedLayout(
                "it looks like SDNQ's, but no quantization_config.json is beside the file. Without that, a "
                "rotated or minifloat weight cannot be told from a plain one"
            )
        try:
            settings = self._settings(name, parts) if self._config else {}
        except (AttributeError, TypeError, re.error) as error:
            raise UnsupportedLayout(f"SDNQ's config is damaged ({error})") from None
        return {"old": old, **settings}, {leaf.removeprefix(_OLD_PREFIX): x for leaf, x in parts.items()}

    def _settings(self, weight: str, tensors: Tensors) -> dict[str, Any]:
        """``element`` if it is known, ``hadamard`` (the largest group, or 0) and ``weight_only``."""
        exceptions, dtypes, weight_only = self._lists
        settings = {**self._config, **exceptions.get(weight, {})}
        for name in (*filter(settings.get, _CODEBOOKS), *tensors.keys() & _QUANTIZED_SCALES):
            raise UnsupportedLayout(f"SDNQ's {name} is not supported")
        if (matmul := settings.get("quantized_matmul_dtype")) not in _MATMULS:
            raise UnsupportedLayout(f"SDNQ's quantized_matmul_dtype {matmul!r} is not supported")

        dtype = settings.get("weights_dtype", "int8")
        own = dtypes.get(weight, dtype).lower()
        if own.startswith("minimum") or own.endswith(("bit", "bits")):
            # A layer that is raised to the bound has integers, and its tensors tell which.
            own = dtype if _bits(dtype) >= _bits(own) else ""
        if own and own not in _FLOAT_ELEMENTS and not re.fullmatch("int[2-8]|uint[1-8]", own):
            raise UnsupportedLayout(f"SDNQ's weights_dtype {own!r} is not supported")
        return {
            "element": _FLOAT_ELEMENTS.get(own, own),
            "hadamard": settings.get("hadamard_group_size", 256) if settings.get("use_hadamard") else 0,
            "weight_only": weight_only.get(weight, False),
        }

    def read(self, saved: SerializedLayer) -> QuantizedWeight:
        return _read(saved)


def _bits(dtype: str) -> int:
    return int(next(iter(re.findall(r"\d+", dtype)), 1))


def _read(saved: SerializedLayer) -> QuantizedWeight:
    stored, scale = saved.tensors.pop("weight"), saved.take("scale", FLOATS)
    zero = saved.take("zero_point", FLOATS, scale.shape) if "zero_point" in saved.tensors else None
    element = _element(saved, stored, unsigned=zero is not None)
    bits = ELEMENTS[element].bits
    count = stored.numel() if bits == 8 or stored.dtype == torch.bool else stored.numel() * 8 // bits
    shape = saved.shape or _shape(stored, scale, count, bits)
    if count != math.prod(shape):
        raise UnsupportedLayout(f"its weight holds {count} codes, and {list(shape)} has {math.prod(shape)}")

    for_matmul = scale.dim() == 2 and scale.shape[0] == 1 < scale.shape[1]
    order, groups = _arrangement(shape, scale, for_matmul)
    n = shape[order[0]]
    k = count // n
    if bits == 8 and stored.dim() == 2 and stored.shape != ((k, n) if for_matmul else (n, k)):
        raise UnsupportedLayout(
            f"its weight has the shape {list(stored.shape)}, which is not one for {list(shape)}"
        )

    def by_group(values: Tensor) -> Tensor:
        if len(shape) == 2 or values.dim() == 2:
            return values.reshape(-1, groups).expand(n, groups).contiguous()
        spread = [groups if dim == order[-1] else size for dim, size in enumerate(shape)]
        return values.reshape(spread).permute(order).reshape(n, -1).contiguous()

    if bits in (2, 4) and len(shape) == 2 and k * bits % 8 == 0:
        codes = resized(stored.view(n, -1), n, packing.row_bytes(k, bits))
    else:
        fields = _unpacked(stored, bits, saved.setting("old", False))
        fields = (
            fields.t() if for_matmul and bits == 8 else fields.reshape(shape).permute(order).reshape(n, k)
        )
        codes = packing.pack(fields.contiguous(), bits)
    scales = by_group(scale)
    if zero is None and scales.shape[1] == 1:
        group, parts = 0, {"codes": codes, "scales": scales[:, 0].float()}
    else:
        group = k // scales.shape[1]
        parts = {"codes": codes, "scales": scales.new_ones(n, dtype=torch.float32), "group_scales": scales}
    if zero is not None:
        parts["offsets"] = by_group(zero).to(scales.dtype)
    parts |= _low_rank(saved, shape)
    layout = sdnq.Sdnq(
        sdnq.PREFIX + element,
        element,
        group=group,
        group_scale=str(scale.dtype if group else torch.float32).removeprefix("torch."),
        offsets=zero is not None,
        rotation=_rotation(saved.setting("hadamard", 0), shape),
    )
    activations = "float" if saved.setting("weight_only", False) else "dynamic"
    return QuantizedWeight(layout, shape, parts, order, activations)


def _element(saved: SerializedLayer, stored: Tensor, *, unsigned: bool) -> str:
    """The type of the codes, which the tensors must bear out if the config names it."""
    named, sign = saved.setting("element", ""), "u" * unsigned
    if stored.dtype not in (torch.uint8, torch.int64, torch.bool):
        found = [name for name, element in ELEMENTS.items() if element.dtype == stored.dtype and not unsigned]
    elif stored.dtype != torch.uint8:
        found = [f"{sign}int1"]
    else:
        sizes = [bits for bits in range(1, 9) if _may_hold(stored, bits, saved.shape)]
        found = [f"{sign}int{bits}" for bits in sizes]
    found = [name for name in found if ELEMENTS.get(name) and (named or name) == name]
    if not found:
        wanted = f"{named or 'any type'}{f' for a weight {list(saved.shape)}' if saved.shape else ''}"
        raise UnsupportedLayout(f"its weight, {stored.dtype} {list(stored.shape)}, is not {wanted}")
    if len(found) > 1:
        raise UnsupportedLayout(
            f"only the model or a quantization_config.json can tell whether it is {' or '.join(found)}"
        )
    return found[0]


def _may_hold(stored: Tensor, bits: int, shape: tuple[int, ...] | None) -> bool:
    if shape and stored.numel() * 8 != math.prod(shape) * bits:
        return False
    if bits == 8:
        return stored.dim() > 1 and bool(shape or stored.shape[1:] not in ((3,), (5,), (7,)))
    pack_bytes = len(_PACKS[bits]) * bits // 8
    return stored.shape[1:] == ((pack_bytes,) if pack_bytes > 1 else ())


def _shape(stored: Tensor, scale: Tensor, count: int, bits: int) -> tuple[int, ...]:
    """The weight's shape where no module tells it. A convolution in matmul mode passes for a matrix."""
    # One byte a code shows the shape, unless the third dimension may be a group's.
    if bits == 8 and stored.dim() == scale.dim() > 3 and scale.shape[2] == stored.shape[2]:
        return tuple(stored.shape)
    if scale.numel() == 1 and bits == 8 and stored.dim() == 2:
        return tuple(stored.shape)
    n = scale.shape[1] if scale.dim() == 2 and len(scale) == 1 else len(scale) if scale.dim() else 1
    if scale.numel() == 1 or scale.shape[2:] not in ((), (1,)) or count % n:
        raise UnsupportedLayout("only the model can tell the shape of its weight")
    return n, count // n


def _arrangement(shape: tuple[int, ...], scale: Tensor, for_matmul: bool) -> tuple[tuple[int, ...], int]:
    """The order of dimensions with the outputs first and each group as a run, and the number of groups.

    A convolution has a scale for each tap, so its inputs come last.
    """
    natural, (first, second, *taps), sizes = tuple(range(len(shape))), shape, list(scale.shape)
    if sizes in ([1, 1], [first, 1]) or (for_matmul and sizes[1] == first):
        return natural, 1
    groups = math.prod(sizes[1:2])
    if sizes in ([first, 1, *taps], [first, groups, 1, *taps]) and second % groups == 0:
        return (0, *natural[2:], 1), groups
    groups = math.prod(sizes[:1])
    if taps and sizes in ([1, second, *taps], [groups, 1, second, *taps]) and first % groups == 0:
        return (1, *natural[2:], 0), groups
    raise UnsupportedLayout(f"its scale has the shape {sizes}, which is not one for a weight {list(shape)}")


def _unpacked(stored: Tensor, bits: int, old: bool) -> Tensor:
    if bits == 8 or stored.dtype == torch.bool:
        return stored if bits == 8 else stored.to(torch.uint8)
    packs = stored.to(torch.uint8).reshape(len(stored), -1)
    codes = []
    for pieces in _THREE_BITS_IN_2025 if old and bits == 3 else _PACKS[bits]:
        code, filled = packs.new_zeros(len(packs)), 0
        for byte, bit, length in pieces:
            code |= ((packs[:, byte] >> bit) & (2**length - 1)) << filled
            filled += length
        codes.append(code)
    return torch.stack(codes, dim=1)


def _low_rank(saved: SerializedLayer, shape: tuple[int, ...]) -> dict[str, Tensor]:
    if "svd_up" not in saved.tensors:
        return {}
    if len(shape) != 2:
        raise UnsupportedLayout("SDNQ's use_svd is not supported on convolutions")
    (n, k), rank = shape, saved.tensors["svd_up"].numel() // shape[0]
    up = saved.take("svd_up", FLOATS, [n, rank], [rank, n])
    down = saved.take("svd_down", FLOATS, [rank, k], [k, rank])
    if rank == n == k:
        raise UnsupportedLayout(
            "its SVD has full rank, so it cannot be told whether the factors are transposed"
        )
    if (up.shape, down.shape) != ((n, rank), (rank, k)):
        up, down = up.t(), down.t()
    return {"up": up.contiguous(), "down": down.contiguous()}


def _rotation(largest: int, shape: tuple[int, ...]) -> int:
    if largest and len(shape) != 2:
        raise UnsupportedLayout("SDNQ's use_hadamard is not supported on convolutions")
    group = math.gcd(1 << (min(shape[1], largest) - 1).bit_length(), shape[1]) if largest else 1
    return group if group >= 4 else 1
