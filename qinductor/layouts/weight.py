"""A weight that exists only in quantized form, and the op that stands for it in a graph."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import hardware, layouts
from qinductor.layouts.base import BY_ROW, Layout, Parts
from qinductor.layouts.slices import Matrix, row_slices
from qinductor.ops import prims
from qinductor.reporting import QinductorError

OWN_FORMAT, OWN_VERSION = "qinductor", 1
# With this many slices, the temporaries of quantizing take less memory than the codes.
_FRUGAL = 64


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight of ``shape``. With its dimensions in ``order``, and all but the first merged, it is the matrix
    that the parts hold. Only ``shape``, ``layout.name`` and ``dequantize`` are public.
    """

    layout: Layout
    shape: tuple[int, ...]
    parts: Parts = field(repr=False)
    order: tuple[int, ...] = (0, 1)
    # How the layer's input is quantized: "dynamic" (by its rows' own scales), "float" (not at all), or
    # "static" (to the weight's type, with the `input_scale` part or else with a scale of 1).
    activations: str = "dynamic"
    bank: bool = False  # whether it is a matrix for each expert, and the parts hold them one below the other

    @classmethod
    def of(cls, matrix: Matrix, layout: Layout, device: torch.device, seed: int = 0) -> "QuantizedWeight":
        n, k = matrix.shape
        # Parts made under inference mode could not be written again outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            parts = layout.empty(n, k, device)
            layout.quantize([matrix], parts, seed=seed, slices=_FRUGAL)
        return cls(layout, (n, k), parts)

    @classmethod
    def parse(cls, text: str, parts: Sequence[Any]) -> "QuantizedWeight":
        layout, shape, names, *rest = _parse(text)
        return cls(layout, shape, dict(zip(names, parts, strict=True)), *rest)

    @property
    def text(self) -> str:
        """All but the tensors, as JSON. It is also the description of a layer in our own file format."""
        form = {"layout": asdict(self.layout), "parts": list(self.parts), "shape": self.shape}
        rest = {"order": self.order, "activations": self.activations} | ({"bank": True} if self.bank else {})
        return json.dumps({"format": OWN_FORMAT, "version": OWN_VERSION, **form, **rest})

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return matrix_shape(self.shape, self.order, self.bank)

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return replace(self, parts={name: part.to(device) for name, part in self.parts.items()})

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The float weight, rounded as the format's own tools round it. ``pre_quant_scale`` is not in it."""
        return self._shaped(self._in_slices(self.layout.decode_as_its_tools, dtype))

    def effective(self, dtype: torch.dtype) -> Tensor:
        """The float weight that has this one's effect."""
        return self._shaped(self._in_slices(self._decode_smoothed, dtype))

    def linear(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """``F.linear`` without kernels of ours. Rotating the input costs less than rotating the weight."""
        if "smoothing" in self.parts:
            x = x * self.parts["smoothing"].to(x.dtype)
        if self.activations == "static" and not (x.requires_grad and torch.is_grad_enabled()):
            scale, codes = self.parts.get("input_scale", 1), self.layout.codes
            rounded = (x.float() / scale).clamp(-codes.largest, codes.largest).to(codes.dtype).float() * scale
            x = torch.where(x.isfinite(), rounded.to(x.dtype), x)
        at_once = self.layout.is_plain  # it has no temporaries
        with torch.autocast(self.device.type, enabled=False):
            decode = self.layout.decode_rotated
            matrix = decode(self.parts, self.shape[1], dtype) if at_once else self._in_slices(decode, dtype)
        return F.linear(prims.rotate(x, group=self.layout.rotation), matrix, bias)

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(f"qinductor: the quantized weight is {list(self.shape)}, not {list(shape)}")

    def rewritten(self, weight: Tensor, seed: int) -> "QuantizedWeight":
        """Another effective weight in the same layout. Unchanged rows keep their codes if they can."""
        self.check_shape(weight.shape)
        matrix = as_matrix(weight.detach().to(self.device), self.order, self.bank)
        same = (matrix == self._in_slices(self._decode_smoothed, matrix.dtype)).all(1)
        if same.all():
            return self
        if "smoothing" in self.parts:
            smoothing = self.parts["smoothing"].float()
            matrix = torch.where(smoothing == 0, 0, matrix / smoothing)
        if "up" in self.parts:
            low_rank = self.parts["up"].float() @ self.parts["down"].float()
            matrix = matrix - prims.rotate(low_rank, group=self.layout.rotation)
        parts = dict(self.of(matrix, self.layout, self.device, seed).parts)
        shared = [name for name in parts if name not in BY_ROW]
        rows_apart = not self.layout.per_tensor and not self.layout.blocks
        if rows_apart and all(torch.equal(parts[name], self.parts[name]) for name in shared):
            for name in parts.keys() - shared:
                new, old = (x[name].view(torch.uint8).view(len(same), -1) for x in (parts, self.parts))
                new[same] = old[same]
        return replace(self, parts={**self.parts, **parts})

    def rows(self, *spans: slice) -> "QuantizedWeight":
        """Some rows of a matrix, one span after the other, in memory of their own."""
        k, rows, matrix = self.matrix_shape[1], self.layout.rows, replace(self, order=(0, 1), bank=False)
        views = [replace(matrix, shape=(s.stop - s.start, k), parts=rows(self.parts, s)) for s in spans]
        return self.stacked(views)

    def experts(self, numbers: Sequence[int], dtype: torch.dtype) -> Tensor:
        """``effective(dtype)[numbers]`` of a bank."""
        n, numbers = self.shape[self.order[1]], [range(self.shape[0])[number] for number in numbers]
        chosen = self.rows(*(slice(number * n, (number + 1) * n) for number in numbers))
        return replace(self, shape=(len(numbers), *self.shape[1:]), parts=chosen.parts).effective(dtype)

    def stacks_with(self, other: "QuantizedWeight", but_for: Collection[str] = ()) -> bool:
        """Whether the two agree in their layout, and in the parts that serve all rows."""
        shared = self.parts.keys() - {*BY_ROW, *but_for}
        is_alike = replace(other, shape=self.shape).text == self.text
        return is_alike and all(self.parts[name].tolist() == other.parts[name].tolist() for name in shared)

    @staticmethod
    def stacked(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Matrices that stack with each other, one below the other."""
        first = weights[0]
        parts = {
            name: _cat([weight.parts[name] for weight in weights]) if name in BY_ROW else part.clone()
            for name, part in first.parts.items()
        }
        return replace(first, shape=(sum(weight.shape[0] for weight in weights), first.shape[1]), parts=parts)

    @staticmethod
    def joined(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """``stacked``, for matrices that were quantized apart. Their inputs get scales on each call."""
        loose = []
        for weight in weights:
            parts = {name: part for name, part in weight.parts.items() if name != "input_scale"}
            activations = "float" if weight.activations == "float" else "dynamic"
            layout = replace(weight.layout, per_tensor=False)
            loose.append(replace(weight, layout=layout, parts=parts, activations=activations))
        unread = loose[0].parts if loose[0].device.type == "meta" else ()
        if not all(loose[0].stacks_with(other, but_for=unread) for other in loose[1:]):
            raise layouts.UnsupportedLayout("the matrices that make it up are not stored alike")
        if any(weight.shape[0] % weight.layout.rows_together for weight in loose):
            raise layouts.UnsupportedLayout("the matrices that make it up do not fill their blocks")
        return QuantizedWeight.stacked(loose)

    def _decode_smoothed(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        if "smoothing" not in parts:
            return self.layout.decode(parts, width, dtype)
        return (self.layout.decode(parts, width, torch.float32) * parts["smoothing"]).to(dtype)

    def _in_slices(self, decode: Any, dtype: torch.dtype) -> Tensor:
        if self.device.type == "meta":
            raise QinductorError(
                "qinductor: the quantized weight is offloaded, and can be neither read nor written. For a "
                "LoRA, merge first and offload then, or leave it unfused."
            )
        n, k = self.matrix_shape
        matrix = torch.empty(n, k, dtype=dtype, device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            for rows in row_slices(n, k, self.device, self.layout.rows_together):
                matrix[rows] = decode(self.layout.rows(self.parts, rows), k, dtype)
        return matrix

    def _shaped(self, matrix: Tensor) -> Tensor:
        permuted = matrix.view([self.shape[dim] for dim in self.order])
        weight = permuted.permute([self.order.index(dim) for dim in range(len(self.order))])
        # A convolution gives its output its weight's memory format, which even the strides of one tap tell.
        return weight.clone(memory_format=torch.contiguous_format) if weight.dim() > 2 + self.bank else weight


Value = Tensor | QuantizedWeight


def as_matrix(weight: Tensor, order: Sequence[int], bank: bool = False) -> Tensor:
    return weight.permute(*order).flatten(0, int(bank)).flatten(1)


def matrix_shape(shape: Sequence[int], order: Sequence[int], bank: bool = False) -> tuple[int, int]:
    sizes = [shape[dim] for dim in order]
    return math.prod(sizes[: 1 + bank]), math.prod(sizes[1 + bank :])


def filter_order(dims: int, *, transposed: bool = False) -> tuple[int, ...]:
    """The ``order`` of a convolution's weight: its outputs, its taps, and last its inputs, as in a pixel."""
    return int(transposed), *range(2, dims + 2), int(not transposed)


def rows_of(value: Value, *spans: slice) -> Value:
    """Some rows, one span after the other, in memory of their own."""
    if isinstance(value, QuantizedWeight):
        return value.rows(*spans)
    return _cat([value[span] for span in spans])


def with_halves_swapped(value: Value) -> Value:
    n = value.shape[0]
    return rows_of(value, slice(n // 2, n), slice(0, n // 2))


def text_as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


@cache
def _parse(text: str) -> tuple[Any, ...]:
    form = json.loads(text)
    shape, names, order = (tuple(form[key]) for key in ("shape", "parts", "order"))
    return (
        layouts.described(form["layout"]),
        shape,
        names,
        order,
        form["activations"],
        form.get("bank") is True,
    )


def _cat(parts: list[Tensor]) -> Tensor:
    """Not every device concatenates FP8."""
    return torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def _effective_weight(parts: list[Tensor], text: str, dtype: torch.dtype) -> Tensor:
    weight = QuantizedWeight.parse(text, parts)
    named, device = dict(weight.parts), weight.device
    if not hardware.target_of(device).multiplies(named["codes"].dtype):
        named["codes"] = named["codes"].view(torch.uint8)
    with torch.autocast(device.type, enabled=False):
        return weight._shaped(weight._decode_smoothed(named, weight.matrix_shape[1], dtype))


# One node in Dynamo's graph, which the passes look for. If it stays, AOTAutograd traces its definition, so it
# needs nothing from the backend that runs it.
torch.library.define("qinductor::effective_weight", "(Tensor[] parts, str text, ScalarType dtype) -> Tensor")
torch.library.impl("qinductor::effective_weight", "CompositeImplicitAutograd", _effective_weight)
EFFECTIVE_WEIGHT = torch.ops.qinductor.effective_weight.default
