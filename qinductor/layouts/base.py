"""What every layout has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.hardware import Target
from qinductor.layouts.rounding import Rounding, step_at
from qinductor.layouts.serialized import SerializedLayer, UnsupportedLayout
from qinductor.layouts.slices import Matrix, row_slices
from qinductor.ops import fused, packing, prims
from qinductor.ops.codes import SMALLEST_NORMAL, SMALLEST_SCALE
from qinductor.ops.packing import ELEMENTS, Element, Packing

# The tensors of one weight. These have a row for each of its rows:
#   codes, scales   always; the scales are float32 [N]
#   group_scales, offsets, up
# and these serve all rows:
#   table           float32, the level of each code
#   down            with `up`, a term of low rank that is added before the rotation is undone
#   smoothing       [K], multiplies the input
#   input_scale     float32 [1], the scale of the input's codes
Parts = Mapping[str, Tensor]
BY_ROW = ("codes", "scales", "group_scales", "offsets", "up")

# What a file holds of a layer: its description, and its tensors by the names that follow the layer's.
Written = tuple[dict[str, Any], dict[str, Tensor]]

_GROUP_SCALES = {
    "float32": (torch.float32, 23),
    "bfloat16": (torch.bfloat16, 23),
    "float16": (torch.float16, 23),
    "e4m3": (torch.uint8, 3),
    "e8m0": (torch.uint8, 0),
}


def rotation_for(in_features: int, largest: int = 256) -> int:
    """The largest power of 4, up to a limit, that divides a row."""
    return next(group for group in (256, 64, 16, 4, 1) if group <= largest and in_features % group == 0)


@dataclass(frozen=True)
class Layout:
    """How a weight ``[N, K]`` is stored: ``W = rotate((level * group_scale + offset) * row_scale)``.

    ``docs/api.md`` gives each field's meaning. The kernels follow from the fields, so a new layout needs
    none of its own. The methods are internal.
    """

    name: str
    element: str
    _: KW_ONLY
    group: int = 0
    group_scale: str = "float32"
    offsets: bool = False
    levels: tuple[float, ...] = ()
    per_tensor: bool = False
    rotation: int = 1

    rounds: ClassVar[bool] = False  # whether `level * group_scale` is rounded to an INT8
    blocks: ClassVar[bool] = False  # whether the scales are for square blocks instead of rows

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(map(float, self.levels)))
        unsigned = str(self.element).startswith("uint")
        for holds, demand in (
            (self.element in ELEMENTS, f"element must be one of {', '.join(ELEMENTS)}"),
            (self.group_scale in _GROUP_SCALES, f"group_scale must be one of {', '.join(_GROUP_SCALES)}"),
            (type(self.group) is int and self.group >= 0, "group must be a whole number"),
            (
                type(self.rotation) is int and self.rotation > 0 and self.rotation.bit_count() == 1,
                "rotation must be a power of two",
            ),
            (unsigned or not self.levels, "levels need an unsigned element"),
            (not unsigned or self.offsets or self.levels, "an unsigned element needs offsets or levels"),
            (not self.offsets or self.group, "offsets need a group"),
            (list(self.levels) == sorted(set(self.levels)), "levels must ascend"),
        ):
            if not holds:
                raise UnsupportedLayout(f"layout {self.name!r}: {demand}")
        if self.levels and len(self.levels) != 2**self.codes.bits:
            raise UnsupportedLayout(f"layout {self.name!r}: {self.element} needs {2**self.codes.bits} levels")

    @property
    def codes(self) -> Element:
        return ELEMENTS[self.element]

    @property
    def is_plain(self) -> bool:
        """Whether the codes are a GEMM's operand as they are, on a card that multiplies their type."""
        return self.codes.dtype != torch.uint8 and not self.group

    @property
    def rows_together(self) -> int:
        """Rows can be split at the multiples of this."""
        return fused.BLOCK if self.blocks else 1

    def fitted(self, in_features: int, target: Target, *, rotate: bool) -> "Layout":
        """The variant for one layer. Raises ``UnsupportedLayout`` if there is none."""
        return replace(self, rotation=rotation_for(in_features, self.rotation) if rotate else 1)

    def packing(self, width: int) -> Packing:
        return Packing(width, *self.codes[:3], self.group, _GROUP_SCALES[self.group_scale][1], self.rounds)

    def part_types(self, n: int, k: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each part that ``quantize`` fills."""
        types = {
            "codes": ((n, packing.row_bytes(k, self.codes.bits)), self.codes.dtype),
            "scales": ((n,), torch.float32),
        }
        dtype, mantissa = _GROUP_SCALES[self.group_scale]
        if self.group:
            groups = -(-k // self.group)
            types["group_scales"] = (n, groups), dtype
        if self.offsets:
            types["offsets"] = (n, groups), dtype if mantissa == 23 else torch.float32
        if self.levels:
            types["table"] = (len(self.levels),), torch.float32
        return types

    def empty(self, n: int, k: int, device: torch.device) -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in self.part_types(n, k).items()
        }

    def rows(self, parts: Parts, rows: slice) -> dict[str, Tensor]:
        """Views of the parts that stand for some of the rows."""
        return {name: part[rows] if name in BY_ROW else part for name, part in parts.items()}

    def numbers_among_codes(self, parts: Parts) -> list[Tensor]:
        """The scales and offsets that are no parts of their own."""
        return []

    def quantize(self, weights: Sequence[Matrix], out: Parts, *, seed: int = 0, slices: int = 1) -> None:
        """Fill the parts that ``empty`` gave with the weights, one below the other.

        More ``slices`` take longer and need less memory.
        """
        device, start = out["codes"].device, 0
        rounding = Rounding.seeded(seed, device)
        for weight in weights:
            n, k = weight.shape
            spans = list(row_slices(n, k, device, self.rows_together, at_least=slices))
            amax = None
            if self.per_tensor:
                largest = [self._rotated(weight[span], device).abs().amax() for span in spans]
                amax = torch.stack(largest).amax()
            for span in spans:
                views = self.rows(out, slice(start + span.start, start + span.stop))
                for name, part in self.encode(self._rotated(weight[span], device), amax, rounding).items():
                    views[name].copy_(part)
            start += n

    def _rotated(self, rows: Tensor, device: torch.device) -> Tensor:
        return prims.rotate(rows.to(device, torch.float32).contiguous(), group=self.rotation)

    def encode(self, rows: Tensor, amax: Tensor | None, rounding: Rounding) -> dict[str, Tensor]:
        """The parts for rotated float32 rows. ``amax`` is the whole weight's, if it has one scale."""
        largest = max(map(abs, self.levels), default=self.codes.largest)
        if rounding.is_stochastic and self.levels and self.levels[0] < 0 < self.levels[-1]:
            largest = min(-self.levels[0], self.levels[-1])
        parts = {"scales": rows.new_ones(len(rows))}
        if not self.group or self.group_scale == "e4m3":
            amax = rows.abs().amax(1) if amax is None else amax.expand(len(rows))
            parts["scales"] = (amax / (largest * 448 if self.group else largest)).clamp(min=SMALLEST_SCALE)
            rows = rows * parts["scales"].reciprocal()[:, None]
        if self.group:
            rows = self._encode_groups(rows, largest, rounding, parts)
        if self.levels:
            parts["table"] = rows.new_tensor(self.levels)
        fields = (
            rounding.to_indices(rows, parts["table"]) if self.levels else rounding.to_codes(rows, self.codes)
        )
        return parts | {"codes": packing.pack(fields, self.codes.bits)}

    def _encode_groups(
        self, rows: Tensor, largest: float, rounding: Rounding, parts: dict[str, Tensor]
    ) -> Tensor:
        """Add the group scales and offsets to ``parts``, and return the rows without them."""
        n, k = rows.shape
        groups = F.pad(rows, (0, -k % self.group)).unflatten(1, (-1, self.group))
        if self.offsets:
            parts["offsets"] = groups.amin(2).to(self.part_types(n, k)["offsets"][1])
            groups = groups - parts["offsets"][..., None]
        parts["group_scales"] = self.store_scales(groups.abs().amax(2) / largest, up=rounding.is_stochastic)
        scales = self.packing(k).scales(parts["group_scales"])[..., None]
        return torch.where(scales < SMALLEST_NORMAL, 0, groups / scales).flatten(1)[:, :k]

    def nbytes(self, n: int, k: int) -> int:
        """Of a matrix with all its parts."""
        return sum(part.nbytes for part in self.empty(n, k, torch.device("meta")).values())

    def store_scales(self, scales: Tensor, *, up: bool) -> Tensor:
        """Float32 group scales as they are stored. Powers of two are always rounded up."""
        if self.group_scale == "e8m0":
            return ((scales.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F800000).add(0x7FFFFF) >> 23).to(
                torch.uint8
            )
        if self.group_scale == "e4m3":
            step = step_at(scales, ELEMENTS["e4m3"])
            scales = (scales / step).ceil() * step if up else scales
            return scales.clamp(max=448).to(torch.float8_e4m3fn).view(torch.uint8)
        dtype = _GROUP_SCALES[self.group_scale][0]
        return (scales * (1 + torch.finfo(dtype).eps) if up else scales).to(dtype)

    def decode_rotated(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        """The matrix that multiplies a rotated input."""
        codes = parts["codes"]
        if self.is_plain and codes.dtype != torch.uint8:
            matrix = fused.decode(codes, parts["scales"], dtype)
        else:
            values = self.packing(width).values(codes, *map(parts.get, ("group_scales", "offsets", "table")))
            matrix = fused.decode(values, parts["scales"], torch.float32).to(dtype)
        return matrix.addmm(parts["up"].to(dtype), parts["down"].to(dtype)) if "up" in parts else matrix

    def decode(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        """The matrix, rounded once."""
        if self.rotation == 1 and "up" not in parts:
            return self.decode_rotated(parts, width, dtype)
        return prims.rotate(self.decode_rotated(parts, width, torch.float32), group=self.rotation).to(dtype)

    def decode_as_its_tools(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        """``decode``, with the further roundings of the format's own tools."""
        return self.decode(parts, width, dtype)

    def read(self, saved: SerializedLayer) -> tuple["Layout", tuple[int, int], Parts]:
        """The variant, shape and parts of a layer in the ComfyUI format of this name.

        This and ``write`` look at no values, so that they can be tried on the ``meta`` device first.
        """
        raise UnsupportedLayout(f"{self.name!r} is not one of ComfyUI's formats")

    def write(self, parts: Parts, n: int, k: int) -> Written | None:
        """The layer in one of ComfyUI's formats, if one can hold it."""
        return None
