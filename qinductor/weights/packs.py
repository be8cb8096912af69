"""Which weights are quantized together, and quantizing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qinductor import hardware, reporting
from qinductor.layouts import Layout
from qinductor.layouts.weight import as_matrix, matrix_shape
from qinductor.templates import weights as kernel

Parts = Mapping[str, Tensor]
# With this many slices, the temporaries of quantizing in PyTorch take about the memory of the codes.
_SLICES = 16


@dataclass(frozen=True)
class Source:
    """A float weight among a graph's inputs."""

    name: str
    position: int
    order: tuple[int, ...]  # as in `QuantizedWeight`
    shape: tuple[int, ...]
    dtype: torch.dtype
    bank: bool = False


@dataclass(frozen=True)
class Pack:
    """Weights that one GEMM multiplies, to be quantized one below the other."""

    sources: tuple[Source, ...]
    layout: Layout
    device: torch.device

    @cached_property
    def shape(self) -> tuple[int, int]:
        shapes = [matrix_shape(source.shape, source.order, source.bank) for source in self.sources]
        return sum(rows for rows, _ in shapes), shapes[0][1]

    def quantized(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """The parts, in new memory."""
        parts = self.layout.empty(*self.shape, self.device)
        self.quantize(inputs, parts)
        return parts

    def quantize(self, inputs: Sequence[Tensor], parts: Parts) -> None:
        """Kept copies and passing ones both come from here, and so have the same bits."""
        layout, device = self.layout, self.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            matrices = [as_matrix(inputs[x.position], x.order, x.bank) for x in self.sources]
            by_rows = layout.is_plain and not (layout.per_tensor or layout.blocks)
            if by_rows and kernel.accepts(hardware.target_of(device), parts["codes"], layout.rotation):
                kernel.quantize(matrices, parts["codes"], parts["scales"], layout.rotation)
            else:
                layout.quantize(matrices, parts, slices=_SLICES)
        reporting.current().quantizations += len(matrices)
