"""The CUDA GEMM: each tile and epilogue compiles, and on an H100 agrees with the definition."""

import itertools
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_problem import BF16, FP8, FP16, FP32, INT8, Problem
from helpers import compiler_log, sqnr, without_interpreter

from qinductor import QinductorError
from qinductor.cuda import nvrtc
from qinductor.cuda.sm90 import gemm, launch
from qinductor.ops import fused, scale_groups

EPILOGUES = ["plain", "gelu", "lora", "gate", "gathered", "rope", "rope_matrix", "codes"]
EPILOGUES += ["swiglu", "geglu", "low_rank", *(f"{x}+low_rank" for x in ("gate", "rope", "swiglu", "gelu"))]
LONG = ("gate", "gathered", "lora", "gate+low_rank")  # those that follow a long sum

pytestmark = pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")


def widest(epilogue):
    """A low-rank term has 16 bits, and only a residual widens the output beyond its type."""
    return FP16 if "low_rank" in epilogue and "gate" not in epilogue else FP32


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_the_sources_compile_and_do_not_spill(epilogue):
    """Every tile as FLUX has it, then all that costs registers: a batch, ragged columns and float32."""
    problems = [Problem(epilogue, FP8, BF16, 1, 20, 768, 8192 if epilogue in LONG else 16, device="cpu")]
    problems += [Problem(epilogue, INT8, BF16, 1, 20, 256, 16, device="cpu")] if epilogue in LONG else []
    problems += [
        Problem(epilogue, INT8, widest(epilogue), 3, 20, 512 if "glu" in epilogue else 416, 16, 32, "cpu")
    ]
    sources = [variant.source() for problem in problems for variant in problem.variants()]
    sources += (
        [gemm.requantize_source(BF16, 3072), gemm.requantize_source(FP32, 0)] if epilogue == "codes" else []
    )
    for source in sources:
        log = compiler_log(source)
        # A LoRA's term costs the widest tiles a few registers too many, outside the main loop.
        allowed = 16 if "low_rank" in epilogue else 4 * (epilogue == "lora")
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= allowed, source
        # ptxas tells when it has to serialise the products, or ignores the sharing out of registers.
        assert not re.search("warning|Performance Loss|ignored", log), log


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_every_tile_on_ragged_problems(hopper, epilogue, seed):
    pick, head = random.Random(f"{epilogue} {seed}").choice, [128, 64, 32, 128][seed]
    dtype, out = [(FP8, BF16), (INT8, FP16), (FP8, widest(epilogue)), (INT8, BF16)][seed]
    batch, tokens = [(1, 4611), (3, 777), (2, 1), (1, 193)][seed]
    n = 1536 if seed < 2 else head * pick([3, 7, 25]) if "rope" in epilogue else pick([32, 416, 3104])
    n = -(-n // 256) * 256 if "glu" in epilogue else n
    problem = Problem(epilogue, dtype, out, batch, tokens, n, pick([16, 400, 1040]) if seed else 8208, head)
    expected = problem.expected()
    for variant in problem.variants():
        assert sqnr(problem.run(variant), expected, -1) > (25 if epilogue == "codes" else 42), variant.tile


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens", "n"), [(1, 65, 768), (3, 1777, 3072), (2, 333, 1024)])
@pytest.mark.parametrize("epilogue", LONG)
def test_cooperative_tiles_on_ragged_problems(hopper, epilogue, batch, tokens, n):
    """Rows end within a warpgroup's share, or before it, and blocks get several tiles."""
    problem = Problem(epilogue, INT8, FP16, batch, tokens, n, 8208)
    assert any(variant.tile.cooperative > 1 for variant in problem.variants())
    for variant in problem.variants():
        assert sqnr(problem.run(variant), problem.expected(), -1) > 42, variant.tile


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(1024, 256, 256), (32, 1472, 32), (768, 768), (96, 160, 256)])
@pytest.mark.parametrize("epilogue", ["plain", "gate", "rope", "swiglu"])
def test_a_stack_of_weights_gives_the_bits_of_one(hopper, epilogue, widths):
    problem = Problem(epilogue, INT8, BF16, 2, 777, sum(widths), 8208)
    ws = [w.clone() for w in problem.w.split(widths)]
    for variant in problem.variants():
        expected = problem.run(variant).to(BF16)
        stacked = variant._replace(starts=tuple(itertools.accumulate(widths[:-1]))).text()
        actual = launch.multiply(
            problem.x, *ws, *problem.operands, variant=stacked, out=torch.zeros_like(expected)
        )
        assert torch.equal(actual, expected), variant.tile


@pytest.mark.parametrize("epilogue", ["rope", "swiglu"])
def test_a_stack_of_weights_costs_no_spills(epilogue):
    variant = Problem(epilogue, INT8, BF16, 1, 20, 1536, 16, device="cpu").variants()[0]
    assert " 0 bytes spill stores" in compiler_log(variant._replace(starts=(512, 1024)).source())


@pytest.mark.gpu
def test_int8_sums_are_exact(hopper):
    problem = Problem("plain", INT8, FP32, 1, 700, 416, 1024)
    for operand, value in zip(problem.operands, (1, 1, 0), strict=True):
        operand.fill_(value)
    for variant in problem.variants():
        assert torch.equal(problem.run(variant).double(), problem.x.double() @ problem.w.double().T)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_codes_are_the_definitions_whatever_the_groups_scales(hopper, batch):
    problem = Problem("codes", INT8, BF16, batch, 333, 3040 + 32 * batch, 64)
    x_scales, w_scales, bias = problem.operands
    x_scales *= torch.randint_like(x_scales, -12, 12).exp2()
    x_scales[0, 5], problem.recipe = 0, "rescale(t0, t1, t2, t3)"
    w_scales[[7, 2000]] *= 300
    bias.zero_()
    for scales in (x_scales, w_scales):
        scales.log2_().round_().exp2_()  # so that the product is exact in any order
    expected = fused.scaled_mm_quantize(
        problem.x, problem.w, problem.operands, problem.recipe, problem.before, 0
    )
    for variant in problem.variants():
        assert torch.equal(problem.run(variant), expected[0].float() * expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("epilogue", ["gate", "rope", "codes"])
def test_a_thousand_repeats_give_the_same_bits(hopper, epilogue, dtype):
    problem = Problem(epilogue, dtype, BF16, 1, 4611, 1536, 8208 if epilogue == "gate" else 1040)
    for variant in problem.variants():
        first = problem.run(variant)
        assert not sum((problem.run(variant) != first).any() for _ in range(1000))


@pytest.mark.parametrize("seed", range(6))
def test_scale_groups_lose_no_more_than_one_scale_a_row_would(seed):
    pick = random.Random(seed).choice
    values = torch.randn(9, pick([32, 416, 1024])) * torch.randint(-9, 12, (9, 1)).exp2()
    values[1:4, 5] *= 2.0 ** pick([3, 10])
    values[4] = 0
    before = torch.randn(9, 24).bfloat16() if seed % 2 else None
    exact = values if before is None else torch.cat([before.float(), values], -1)
    rounded, scales = scale_groups.quantize(values, before)
    assert ((rounded.float() * scales - exact).abs() <= torch.maximum(exact.abs() / 16, scales * 2**-9)).all()
    assert (exact.abs().amax(-1, keepdim=True) / scales)[values.any(-1)].min() > 448 / 2**scale_groups.SLACK


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(bad):
    values = torch.ones(2, 256)
    values[0, 3] = bad
    rounded, scales = scale_groups.quantize(values, None)
    assert (rounded.float() * scales).isfinite().all(-1).tolist() == [False, True]


def test_an_error_of_the_compiler_is_shown():
    with pytest.raises(QinductorError, match=r"(?s)`cuda_ops` off.*no_such_name"):
        nvrtc.cubin("__global__ void kernel() { no_such_name(); }")


def test_an_empty_log_leaves_pythons_own_bytes_alone():
    """NVRTC logs nothing for what it has cached. It still writes a NUL, and Python shares single bytes."""
    code = (
        "from qinductor.cuda import nvrtc; nvrtc._LOGGING = (); "
        "assert nvrtc.build('__global__ void kernel() {}')[1] == ''; "
        "assert all(bytes([n])[0] == n for n in range(256))"
    )
    subprocess.run([sys.executable, "-c", code], env=without_interpreter(), check=True)


def test_processes_share_one_cache_and_mend_a_damaged_file(tmp_path, monkeypatch):
    source = gemm.requantize_source(FP16, 8)
    code = f"import sys; from qinductor.cuda import nvrtc; sys.stdout.buffer.write(nvrtc.cubin({source!r}))"
    environ = without_interpreter(TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda _: subprocess.check_output([sys.executable, "-c", code], env=environ), "ab"
        )
    (file,) = (tmp_path / "qinductor").iterdir()
    assert first == second == file.read_bytes()[: len(first)]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    file.write_bytes(file.read_bytes()[:-100])
    assert nvrtc.cubin.__wrapped__(source) == first
    monkeypatch.delattr(nvrtc, "build")
    assert nvrtc.cubin.__wrapped__(source) == first
