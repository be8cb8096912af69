"""A GEMM with dynamic rows has a kernel for each range of them, and each is timed in its range."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from gemms import BF16, FP8, INT8, check_gemm, gemm_operands, noise
from helpers import compiled, sqnr
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import qinductor
from qinductor import hardware, lowerings
from qinductor.cuda.sm90 import launch
from qinductor.lowerings import gemm, select
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.templates import gemm as templates
from qinductor.templates.gemm import row_limits
from qinductor.templates.tiles import Pin, Pins

H100 = hardware.Target("sm_90", 132, 232448)


class Rigged:
    """Compiles a GEMM for any number of rows. ``winners`` has the start of a description for each size."""

    def __init__(self, monkeypatch, winners):
        self.timed, self.choices = {}, []

        def rigged(name, recipe, candidates, inputs, layout, oracle):
            if len(candidates) > 1:
                rows = int(name.rpartition("_")[2])
                self.timed[rows] = math.prod(layout.size[:-1])
                winner = next(key for key in candidates if key.startswith(winners[rows]))
                candidates = {winner: candidates[winner]}
            return select.select(name, recipe, candidates, inputs, layout, oracle)

        monkeypatch.setattr(gemm, "select", rigged)
        monkeypatch.setattr(templates, "row_limits", row_limits)
        monkeypatch.setattr(gemm, "_PROXY_BYTES", 128 << 20)
        monkeypatch.setattr(select, "_winners", {})
        monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda _: True)
        self.run = torch.compile(self.multiply, backend=self.backend, fullgraph=True)

    @staticmethod
    def multiply(x, w, operands, text):
        return fused.scaled_mm(x, w, operands, text, BF16, True, 0)

    def backend(self, gm, inputs):
        run, chosen = lowerings.compile_graph(gm, inputs, {"fx_graph_cache": False}, Pins())
        self.choices.append(chosen.kernels[0].choice.split("; "))
        return run

    def check(self, rows, device, k=512, **bounds):
        x, w, recipe = gemm_operands((rows,), 32, k, INT8, BF16, device)
        (_, *operands), text = recipes.encode(Call(prims.add, (recipe, noise(rows, 32, device=device))))
        for tensor in (x, operands[0], operands[-1]):
            torch._dynamo.mark_dynamic(tensor, 0, **bounds)
        assert sqnr(self.run(x, w, operands, text), self.multiply(x, w, operands, text), -1) > 42


@pytest.mark.short
def test_each_range_is_timed_at_its_own_size_and_a_call_launches_one_kernel(hopper, pretend, monkeypatch):
    pretend(replace(hardware.target_of(hopper), processors=3))  # which so small a layer keeps busy
    monkeypatch.setattr(templates, "_MIDDLE_ROWS", (96, 128, 192))
    few, small, tma = "triton portable 16x32x256", "triton portable 64x", "triton tma"
    rigged = Rigged(monkeypatch, {16: few, 64: few, 96: tma, 128: "cuda", 192: small, 4096: "torch._int_mm"})
    rigged.check(3, hopper)
    with (
        mock.patch.object(CachingAutotuner, "run", autospec=True, side_effect=CachingAutotuner.run) as triton,
        mock.patch.object(launch, "launcher", wraps=launch.launcher) as cuda,
    ):
        for count, rows in enumerate((64, 65, 96, 97, 128, 129, 192, 193), 1):
            rigged.check(rows, hopper)
            assert triton.call_count + cuda.call_count == count
    assert cuda.call_count == 2
    assert rigged.timed == {rows: rows for rows in (16, 64, 96, 128, 192, 4096)}
    (parts,) = rigged.choices
    starts = ["torch._int_mm", f"up to 192 rows {small}", "up to 128 rows cuda", f"up to 96 rows {tma}"]
    starts.append(f"up to 64 rows {few}")
    assert [part[: len(start)] for part, start in zip(parts, starts, strict=True)] == starts


def test_a_range_beyond_the_bounds_gets_no_kernel(kernels, monkeypatch):
    rigged = Rigged(monkeypatch, {64: "triton"})
    rigged.check(20, kernels, k=32, min=17, max=60)
    assert rigged.timed == {64: 64}
    assert [len(parts) for parts in rigged.choices] == [1]


@pytest.mark.parametrize("width", [2048, 3072, 4096])
@pytest.mark.parametrize("rows", [16, 64, 128, 256, 512])
def test_some_tile_keeps_most_of_an_h100_busy_in_one_wave(rows, width):
    problem = templates.Problem(rows, width, width, BF16)
    tiles = [candidate.tile for candidate in templates.candidates(H100, problem, Pin())]
    assert any(120 < rows // tile.block_m * (width // tile.block_n) <= 264 for tile in tiles)
    assert rows in row_limits(H100, problem)
    assert row_limits(H100, replace(problem, n=16 * width)) == [16, 64]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("scheme", "decibels"), [("int8", 35), ("fp8", 24)])
def test_a_wide_layer_in_every_range(scheme, decibels, mode):
    layer = torch.nn.Linear(2048, 2048, device="cuda", dtype=BF16)
    run = compiled(lambda x: layer(x), scheme=scheme, mode=mode)
    for rows in (40, 0, 1, 16, 17, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 5000):
        x = noise(rows, 2048, device="cuda")
        torch._dynamo.decorators.mark_unbacked(x, 0)
        results = [run(x).clone() for _ in range(3)]
        assert results[-1].shape == x.shape
        assert not rows or sqnr(results[-1], layer(x), -1) > decibels
    assert qinductor.report().graphs == 1


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [FP8, INT8], ids=str)
@pytest.mark.parametrize("rows", [9, 50, 100, 250, 500, 1000])
def test_the_small_tiles(gemm_kernels, codes, rows):
    x, w, recipe = gemm_operands((rows,), 2016, 1040, codes, BF16, "cuda")
    check_gemm(gemm_kernels, x, w, Call(prims.add, (recipe, noise(rows, 2016, device="cuda"))), BF16)
