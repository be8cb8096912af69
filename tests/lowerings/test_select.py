"""The conditions under which the autotuner compiles and times its candidates."""

from unittest import mock

import pytest
import torch
from helpers import SQNR, assert_rows_close, compiled
from torch._inductor import async_compile
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.utils import fresh_cache

from qinductor import lowerings
from qinductor.lowerings import gemm, prepare, select
from qinductor.ops import fused
from qinductor.templates.tiles import Pins

OUTRUN_BY_CUDA = gemm._OUTRUN_BY_CUDA  # which the fixtures empty


@pytest.fixture(autouse=True)
def _nothing_tuned_yet():
    with fresh_cache(), mock.patch.dict(select._winners, clear=True):
        yield


@pytest.mark.short
def test_candidates_are_compiled_in_this_process_and_launched_at_full_speed(kernels):
    seen = set()

    def observed(function):
        def call(*args, **kwargs):
            slow = torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher)
            seen.add((function.__name__, slow, async_compile.get_compile_threads() > 1))
            return function(*args, **kwargs)

        return mock.patch.object(AlgorithmSelectorCache, function.__name__, call)

    layer, x = torch.nn.Linear(64, 64).to(kernels), torch.randn(20, 64, device=kernels)
    with (
        # A pool that is still starting when the process ends can hold up its exit for minutes.
        mock.patch.object(async_compile.AsyncCompile, "use_process_pool", return_value=False),
        observed(AlgorithmSelectorCache.make_precompile_fn),
        observed(AlgorithmSelectorCache.benchmark),
    ):
        assert_rows_close(compiled(layer, scheme="int8", compile_threads=2)(x), layer(x), SQNR["int8"])
    assert seen == {("make_precompile_fn", False, False), ("benchmark", False, False)}


def test_inductors_ways_of_tuning_in_another_process_do_no_harm(kernels):
    layer, x = torch.nn.Linear(64, 96).to(kernels), torch.randn(70, 64, device=kernels)
    run = compiled(layer, scheme="int8", autotune_in_subproc=True, pipeline_max_autotune_gemm=True)
    assert_rows_close(run(x), layer(x), SQNR["int8"])


@pytest.mark.parametrize(("spare", "offered"), [(70 * 96 * 4, True), (70 * 96 * 4 - 1, False)])
def test_a_library_is_not_timed_if_its_product_is_large(gemm_kernels, kernels, monkeypatch, spare, offered):
    monkeypatch.setattr(gemm, "SPARE_BYTES", spare)
    x, w = (torch.ones(rows, 32, dtype=torch.int8, device=kernels) for rows in (70, 96))
    text = "rescale(t0, None, None, None)"
    gemm_kernels.compile(lambda site, x, w: fused.scaled_mm(x, w, [], text, torch.float16, True, site))(x, w)
    assert any("_int_mm" in choice for choice in gemm_kernels.offered) == offered


def test_only_small_tiles_are_timed_against_the_cuda_gemm_in_int8(hopper, gemm_kernels, monkeypatch):
    monkeypatch.setattr(gemm, "_OUTRUN_BY_CUDA", OUTRUN_BY_CUDA)
    x, w = (torch.ones(rows, 128, dtype=torch.int8, device=hopper) for rows in (70, 128))
    scales, text = [torch.ones(size, device=hopper) for size in ((70, 1), 128)], "rescale(t0, t1, t2, None)"
    run = gemm_kernels.compile(
        lambda site, x, w, scales: fused.scaled_mm(x, w, scales, text, torch.float16, True, site)
    )
    assert all((y == 128).all() for y in run(x, w, scales))
    assert {choice.split()[0] for choice in gemm_kernels.offered} == {"cuda"}


def test_every_op_states_the_limits_of_its_kernels():
    assert set(prepare._LIMITS) == set(fused.DEFINITIONS)


def test_an_op_that_states_no_limits_is_an_error(monkeypatch):
    monkeypatch.delitem(prepare._LIMITS, fused.quantize)
    with pytest.raises(Exception, match=r"KeyError.*qinductor\.quantize"):
        compiled(torch.nn.Linear(32, 32), scheme="int8")(torch.randn(20, 32))


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_tuning_takes_the_memory_of_a_call_and_keeps_none(codes):
    x, w = torch.randn(16384, 8192, device="cuda").bfloat16(), torch.ones(8192, 8192, device="cuda").to(codes)
    w_scales = torch.ones(8192, device="cuda")

    def layer(x, w, w_scales):
        x, scales = fused.quantize([x], "t0", codes, 0)
        return fused.scaled_mm(x, w, [scales, w_scales], "rescale(t0, t1, t2, None)", torch.bfloat16, True, 1)

    def backend(gm, inputs):
        torch.cuda.reset_peak_memory_stats()
        before, slack = torch.cuda.memory_allocated(), 128 << 20  # to flush L2, and for cuBLAS
        run, _ = lowerings.compile_graph(gm, inputs, {}, Pins())
        assert torch.cuda.max_memory_allocated() - before < 3 * x.numel() + w.numel() + slack
        assert torch.cuda.memory_allocated() - before < slack
        return run

    torch.compile(layer, backend=backend, fullgraph=True)(x, w, w_scales)
