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
        """``filters`` is ``[outputs, *taps, channels / groups]``. The result is contiguous."""
        return torch.ops.qinductor.convolve(image, filters, self.text)


@torch.library.custom_op("qinductor::convolve", mutates_args=())
def _convolve(image: Tensor, filters: Tensor, window: str) -> Tensor:
    """An op, so that torch's convolution gets its strides from here and not from Inductor.

    Inductor gives a dimension of size 1 any stride, and oneDNN then misreads the filters of a grouped layer.
    """
    parsed = Window.parse(window)
    zeros = [count for ends in zip(parsed.before[::-1], parsed.after[::-1], strict=True) for count in ends]
    planes, weight = (x.reshape(-1).view(x.shape).movedim(-1, 1) for x in (image, filters))
    none = [0] * len(parsed.taps)
    arguments = (parsed.stride, none, parsed.dilation, False, none, parsed.groups)
    with torch.autocast(image.device.type, enabled=False):
        return torch.convolution(F.pad(planes, zeros), weight, None, *arguments).movedim(1, -1).contiguous()


@_convolve.register_fake
def _convolve_fake(image: Tensor, filters: Tensor, window: str) -> Tensor:
    pixels = Window.parse(window).output_pixels(image.shape[1:-1])
    return image.new_empty([image.shape[0], *pixels, filters.shape[0]])
