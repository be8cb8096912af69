"""How a convolution's filter moves over an image. An image is ``[batch, *pixels, channels]``."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """Each tuple has a number for each dimension of pixels. ``before`` and ``after`` count added zeros."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int = 1

    @classmethod
    def parse(cls, text: str) -> "Window":
        *tuples, groups = json.loads(text)
        taps, stride, dilation, before, after = map(tuple, tuples)
        return cls(taps, stride, dilation, before, after, groups)

    @property
    def text(self) -> str:
        """The window as an argument of an op."""
        return json.dumps(astuple(self))

    @property
    def is_pointwise(self) -> bool:
        """Whether the convolution is a linear layer on the pixels that it meets."""
        return {*self.taps, self.groups} == {1} and not any(self.before + self.after)

    def output_pixels(self, pixels: Sequence[Any]) -> list[Any]:
        dims = zip(pixels, self.taps, self.stride, self.dilation, self.before, self.after, strict=True)
        return [
            (size + before + after - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, dilation, before, after in dims
        ]

    def convolve(self, image: Tensor, filters: Tensor) -> Tensor:
        """``filters`` is ``[outputs, *taps, channels / groups]``."""
        zeros = [count for ends in zip(self.before[::-1], self.after[::-1], strict=True) for count in ends]
        padded, none = F.pad(image.movedim(-1, 1), zeros), [0] * len(self.taps)
        arguments = (self.stride, none, self.dilation, False, none, self.groups)
        return torch.convolution(padded, filters.movedim(-1, 1), None, *arguments).movedim(1, -1)
