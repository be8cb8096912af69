"""The conditions under which the autotuner compiles and times its candidates."""

from unittest import mock

import pytest
import torch
from helpers import SQNR, assert_rows_close, compiled
from torch._inductor import async_compile
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.utils import fresh_cache

from qinductor.lowerings import select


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
