"""Random convolutions, and what a float convolution gives on their decoded operands."""

import copy

import torch
from torch import nn

from qinductor.ops import prims

CODES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def random_layer(draw, dims):
    """A layer and an input for it, drawn from all of the arguments."""

    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(dims))

    groups, taps = draw.choice([1, 1, 2, 3]), draw.choice([each(1, 2, 3, 4), each(1, 2, 3), each(1)])
    padding = draw.choice(["same", "valid", each(0, 1, 2), each(0, 1, 2)])
    layer = getattr(nn, f"Conv{dims}d")(
        groups * draw.choice([3, 8, 16, 20]),
        groups * draw.choice([1, 8, 13]),
        taps,
        stride=1 if padding == "same" else each(1, 1, 2, 3),
        padding=padding,
        dilation=each(1, 2),
        groups=groups,
        bias=draw.random() < 0.7,
        padding_mode=draw.choice(["zeros", "reflect", "replicate", "circular"]),
    )
    x = torch.randn(*draw.choice([[], [1], [3]]), layer.in_channels, *each(7, 8, 11))
    if x.dim() == dims + 2:
        x *= 10.0 ** torch.arange(len(x)).view(-1, *[1] * (dims + 1))
        if dims > 1 and draw.random() < 0.5:
            return layer.to(memory_format=FORMATS[x.dim()]), x.to(memory_format=FORMATS[x.dim()])
    return layer, x


def decoded(x, scheme, rotation, by_pixel=False):
    """Images or filters, channels second, after a trip through codes with a scale for each of them."""
    dtype, largest = CODES[scheme]
    x = prims.rotate(x.float().movedim(1, -1), group=rotation)
    scale = x.abs().amax(-1 if by_pixel else [*range(1, x.dim())], keepdim=True) / largest
    codes = x * scale.clamp(min=1e-30).reciprocal()
    codes = (codes if dtype.is_floating_point else codes.round()).to(dtype)
    return prims.rotate(codes.float() * scale, group=rotation).movedim(-1, 1)


def on_decoded_operands(layer, x, scheme, rotation):
    exact = copy.deepcopy(layer).double()
    exact.weight.copy_(decoded(layer.weight, scheme, rotation))
    padded = any(layer._reversed_padding_repeated_twice) and layer.padding_mode == "zeros"
    is_gemm = {*layer.kernel_size, layer.groups} == {1} and not padded
    batch = x if x.dim() == layer.weight.dim() else x[None]
    return exact(decoded(batch, scheme, rotation, is_gemm).view_as(x).double()).to(x.dtype)
