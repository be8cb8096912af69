"""From scaled values to codes: to the nearest, or at random and without bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qinductor.ops import codes
from qinductor.ops.packing import Element


@dataclass(frozen=True)
class Rounding:
    generator: torch.Generator | None = None

    @classmethod
    def seeded(cls, seed: int, device: torch.device) -> "Rounding":
        """Seed 0 rounds to the nearest. Any other gives the same codes each time, on one kind of device."""
        return cls(torch.Generator(device).manual_seed(seed % 2**63) if seed else None)

    @property
    def is_stochastic(self) -> bool:
        """If so, scales must be rounded up: a value that saturates is biased."""
        return self.generator is not None

    def to_codes(self, values: Tensor, element: Element) -> Tensor:
        """A code for each value, not yet packed."""
        if self.is_stochastic:
            step = step_at(values, element)
            below = (values / step).floor()
            values = (below + self._goes_up(values / step - below)) * step
        if element.mantissa or element.dtype == torch.int8:
            return codes.round_to_codes(values, element.dtype, codes.QuantSpec.filling(element.dtype))
        return (values.round().clamp(-element.bias, element.largest) + element.bias).to(torch.uint8)

    def to_indices(self, values: Tensor, levels: Tensor) -> Tensor:
        """A level's index for each value. The levels ascend, and may differ from row to row."""
        levels = levels.expand(*values.shape[:-1], -1).contiguous()
        above = torch.searchsorted(levels, values.contiguous()).clamp_(1, levels.shape[-1] - 1)
        low, high = levels.gather(-1, above - 1), levels.gather(-1, above)
        return (above - 1 + self._goes_up((values - low) / (high - low))).to(torch.uint8)

    def _goes_up(self, fraction: Tensor) -> Tensor:
        if not self.is_stochastic:
            return fraction > 0.5
        return torch.rand(fraction.shape, generator=self.generator, device=fraction.device) < fraction


def step_at(values: Tensor, element: Element) -> Tensor | float:
    """The distance between the two codes around each float32 value."""
    if not element.mantissa:
        return 1.0
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp(min=2.0 ** (1 - element.bias)) * 2.0**-element.mantissa
