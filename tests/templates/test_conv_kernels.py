"""Each candidate kernel of ``scaled_conv`` against a float convolution of its operands."""

import random

import pytest
import torch
import torch.nn.functional as F
from candidates import EachCandidate
from helpers import assert_rows_close

from qinductor.ops import fused
from qinductor.ops.window import Window

RECIPE = "add(rescale(t0, t1, t2, t3), t4)"
FP8 = torch.float8_e4m3fn


@pytest.fixture
def conv_kernels(kernels, monkeypatch):
    return EachCandidate(monkeypatch, calls=3)


def operands(window, batch, pixels, channels, outputs, codes, device):
    x = torch.randint(-127, 128, (batch, *pixels, channels * window.groups), device=device)
    w = torch.randint(-127, 128, (outputs * window.groups, *window.taps, channels), device=device)
    x_scales = torch.rand(batch, *[1] * len(pixels), 1, device=device) / 127 + 0.01
    w_scales, bias = torch.rand(2, len(w), device=device) / 127
    residual = torch.randn(batch, *window.output_pixels(pixels), len(w), device=device).bfloat16()
    return x.float().to(codes), w.float().to(codes), x_scales, w_scales, bias, residual


def oracle(window, x, w, x_scales, w_scales, bias, residual):
    """In float64 on the CPU, and without ``Window.convolve``."""
    zeros = [n for dim in reversed(range(len(window.taps))) for n in (window.before[dim], window.after[dim])]
    image = F.pad((x.double() * x_scales).movedim(-1, 1), zeros).cpu()
    filters = (w.double().movedim(0, -1) * w_scales).movedim((-1, -2), (0, 1)).cpu()
    convolve = getattr(F, f"conv{len(window.taps)}d")
    y = convolve(image, filters, bias.double().cpu(), window.stride, 0, window.dilation, window.groups)
    return (y.movedim(1, -1) + residual.cpu()).bfloat16().to(x.device)


def compile_each(each, window, dynamic=False, fast_accum=True):
    text = window.text

    def op(site, x, w, *rest):
        return fused.scaled_conv(x, w, list(rest), RECIPE, torch.bfloat16, fast_accum, site, text)

    return each.compile(op, dynamic)


def check(run, window, given):
    expected = oracle(window, *given)
    for result in run(*given):
        assert_rows_close(result, expected, 40)


def random_window(draw, dims, boxed):
    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(dims))

    stride, groups = ((1,) * dims, 1) if boxed else (each(1, 2, 3), draw.choice([1, 2, 3]))
    return Window(each(1, 2, 3), stride, each(1, 2, 3), each(0, 1, 4), each(0, 1, 2), groups)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.short), *range(1, 12)])
def test_random_windows(seed, kernels, conv_kernels):
    draw, dims, boxed = random.Random(seed), 1 + (seed + 1) % 3, seed % 2 == 0
    window = random_window(draw, dims, boxed)
    pixels = [draw.randint(7, (150, 13, 8)[dims - 1]) for _ in range(dims)]
    channels = draw.choice([16, 48, 144] if boxed or seed % 4 == 1 else [3, 20, 37])
    outputs = draw.choice([24, 136] if channels % 16 == 0 else [9, 32, 70])
    given = operands(
        window, draw.randint(1, 2), pixels, channels, outputs, draw.choice([torch.int8, FP8]), kernels
    )
    check(compile_each(conv_kernels, window), window, given)
    if kernels.type == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert any("tma" in choice for choice in conv_kernels.chosen) or not boxed


@pytest.mark.parametrize("stride", [1, 2])
def test_one_kernel_serves_every_size_of_image(stride, kernels, conv_kernels):
    window = Window((3, 2), (stride, stride), (1, 1), (1, 1), (1, 0))
    run = compile_each(conv_kernels, window, dynamic=None, fast_accum=False)
    for batch, *pixels in ((2, 9, 7), (3, 5, 18)):
        given = operands(window, batch, pixels, 32, 16, FP8, kernels)
        for tensor, dims in ((given[0], 3), (given[2], 1), (given[-1], 3)):
            for dim in range(dims):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        check(run, window, given)
    assert conv_kernels.graphs == 1


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [torch.int8, FP8])
@pytest.mark.parametrize(("stride", "channels", "outputs"), [(1, 256, 512), (1, 320, 320), (2, 128, 256)])
def test_many_tiles_a_processor(stride, channels, outputs, codes, kernels, conv_kernels):
    window = Window((3, 3), (stride, stride), (1, 1), (1, 1), (1, 1))
    given = operands(window, 2, (104, 150), channels, outputs, codes, kernels)
    expected = fused.scaled_conv(*given[:2], list(given[2:]), RECIPE, torch.bfloat16, True, 0, window.text)
    for result in compile_each(conv_kernels, window)(*given):
        assert_rows_close(result, expected, 40)
