"""The kernels compile for each target, fit its shared memory, and reach its matrix instructions."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import without_interpreter


def compile_ahead(*arguments, **variables):
    environ = without_interpreter(CUDA_VISIBLE_DEVICES="", **variables)
    command = [sys.executable, Path(__file__).parents[1] / "support" / "compile_ahead.py", *arguments]
    output = subprocess.check_output(command, env=environ, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    # Triton reuses a barrier's memory once it is dead, which is sound only if it was invalidated.
    assert [kernel for kernel in kernels if kernel["barriers_left"] > 0 or kernel["too_deep"]] == []
    return kernels


BLACKWELL = "flux:fp8 stored:nvfp4,mxfp4,mxfp8 conv:fp8"
TARGETS = [
    ("sm_80", "flux:int8 language:int8 stored:nvfp4,float8_e4m3fn conv:int8", "mma.sync"),
    ("sm_89", "flux:fp8 conv:fp8 rows:fp8", "mma.sync"),
    (
        "sm_90",
        "flux:int8 language:fp8_block stored:asym_w4a8_int8 lora:int8 conv:int8 rows:int8",
        "wgmma.mma_async",
    ),
    ("sm_100", BLACKWELL, "tcgen05.mma"),
    ("sm_120", BLACKWELL, "mma.sync"),
    ("gfx942", "flux:fp8 language:fp8 stored:asym_w4a8_int8 conv:fp8 rows:fp8", "v_mfma"),
    ("gfx1100", "flux:int8 conv:int8", "v_wmma"),
    ("gfx1201", "flux:int8 conv:fp8", "v_wmma"),
]


@pytest.mark.targets
@pytest.mark.parametrize(
    ("target", "jobs", "instruction"),
    [
        pytest.param("sm_90", "flux:fp8 stored:nvfp4 conv:fp8", "wgmma.mma_async", marks=pytest.mark.short),
        *TARGETS,
    ],
)
def test_kernels_compile(target, jobs, instruction):
    kernels = compile_ahead(target, *jobs.split())
    gemms = [kernel for kernel in kernels if kernel["kernel"].startswith("gemm")]
    convolutions = [kernel for kernel in kernels if kernel["kernel"].startswith("conv")]
    names = {kernel["kernel"] for kernel in kernels}
    assert {"quantize", "map_rows", "epilogue", "gemm"} <= names
    assert [kernel for kernel in kernels if not kernel["fits"]] == []
    # ptxas may give up a few registers by choice, to fit one more program on an SM.
    assert [kernel for kernel in kernels if kernel["spilled"] > 16] == []
    for product in (gemms[0], convolutions[0]):
        assert instruction in product["instructions"]
        assert ("cp.async.bulk.tensor" in product["instructions"]) == (target == "sm_90")
    assert any("tanh.approx" in kernel["instructions"] for kernel in kernels) == target.startswith("sm")

    decoding = [
        gemm for gemm in gemms if gemm["model"] == "language" and "WEIGHT_ONLY=True" in gemm["description"]
    ]
    assert bool(decoding) == ("language" in jobs)
    assert ("gemm_unpack" in names) == ("stored" in jobs)
    assert sum("block_scale" in gemm["instructions"] for gemm in gemms) == (3 if jobs == BLACKWELL else 0)


@pytest.mark.targets
@pytest.mark.parametrize(
    ("target", "jobs"),
    [
        ("sm_90", "experts:int8,fp8_block"),
        ("sm_86", "experts:asym_w4a8_int8 gguf:Q4_K"),
        ("gfx1100", "experts:int8"),
    ],
)
def test_the_kernels_for_experts_and_gguf_compile(target, jobs):
    kernels = compile_ahead(target, *jobs.split())
    assert {kernel["model"] for kernel in kernels} == {job.partition(":")[0] for job in jobs.split()}
    assert [kernel for kernel in kernels if not kernel["fits"] or kernel["spilled"] > 16] == []


@pytest.mark.targets
@pytest.mark.parametrize(
    ("target", "jobs", "instruction"),
    [
        ("sm_80", "attention:exact", "mma.sync"),
        ("sm_86", "attention:int8 forms:int8", "mma.sync"),
        ("sm_89", "attention:fp8", "mma.sync"),
        ("sm_90", "attention:int8 attention:exact forms:fp8", "wgmma.mma_async"),
        ("sm_120", "attention:int8", "mma.sync"),
        ("gfx942", "attention:fp8", "v_mfma"),
        ("gfx1201", "attention:int8", "v_wmma"),
    ],
)
def test_attention_compiles(target, jobs, instruction):
    kernels = compile_ahead(target, *jobs.split())
    quantizing = ["quantize_blocks"] * (jobs != "attention:exact")
    assert {kernel["kernel"] for kernel in kernels} == {
        "pool",
        "weigh_blocks",
        "keep_blocks",
        "attend",
        *quantizing,
    }
    # A sparse kernel has up to three loops, and may put a few words aside between them.
    limits = [48 if "POOLED_K" in kernel["description"] else 16 for kernel in kernels]
    assert [
        x for x, limit in zip(kernels, limits, strict=True) if not x["fits"] or x["spilled"] > limit
    ] == []
    assert all(instruction in kernel["instructions"] for kernel in kernels if kernel["kernel"] == "attend")


@pytest.mark.targets
@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_86", "mma.sync"), ("sm_90", "wgmma.mma_async"), ("gfx942", "v_mfma")]
)
def test_masked_attention_compiles(target, instruction):
    kernels = compile_ahead(target, "masked:exact")
    assert {kernel["kernel"] for kernel in kernels} == {"attend"}
    assert [kernel for kernel in kernels if not kernel["fits"] or kernel["spilled"] > 16] == []
    assert all(instruction in kernel["instructions"] for kernel in kernels)


@pytest.mark.targets
@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_the_steps_of_the_newer_models_compile(target):
    kernels = compile_ahead(target, "video:int8", "gated:int8")
    assert [kernel for kernel in kernels if not kernel["fits"]] == []
    # The MLP that is a few tiles deep is there for its shared memory. No model has layers so narrow.
    real = [kernel for kernel in kernels if not re.search(r" K=(128|256),", kernel["description"])]
    assert [kernel for kernel in real if kernel["spilled"] > 16] == []
    for step in ("gather", "as_row", "half=48", "sigmoid_gate", "glu", "gelu(low_rank"):
        assert any(step in kernel["description"] for kernel in kernels), step
    assert {kernel["scalar_loads"] for kernel in kernels if "rope" in kernel["description"]} == {0}


@pytest.mark.targets
def test_hoppers_kernels_do_not_spill_under_the_assembler_of_inductors_workers():
    ptxas = Path(torch.__file__).with_name("bin") / "ptxas"
    if not ptxas.exists():
        pytest.skip("this torch uses Triton's ptxas")
    kernels = compile_ahead("sm_90", "flux:fp8", "flux:int8", "conv:int8", TRITON_PTXAS_PATH=str(ptxas))
    assert max(kernel["spilled"] for kernel in kernels) <= 16
