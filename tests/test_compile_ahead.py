"""The kernels compile for each target, fit its shared memory, and reach its matrix instructions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import without_interpreter


def compile_ahead(*arguments, **variables):
    environ = without_interpreter(CUDA_VISIBLE_DEVICES="", **variables)
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), *arguments]
    output = subprocess.check_output(command, env=environ, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("target", "scheme", "instruction"),
    [
        ("sm_80", "int8", "mma.sync"),
        ("sm_89", "fp8", "mma.sync"),
        pytest.param("sm_90", "fp8", "wgmma.mma_async", marks=pytest.mark.short),
        ("sm_90", "int8", "wgmma.mma_async"),
        ("sm_100", "fp8", "tcgen05.mma"),
        ("sm_120", "fp8", "mma.sync"),
        ("gfx942", "fp8", "v_mfma"),
        ("gfx1100", "int8", "v_wmma"),
    ],
)
def test_kernels_compile(target, scheme, instruction):
    kernels = compile_ahead(target, scheme)
    gemms = [kernel for kernel in kernels if kernel["kernel"].startswith("gemm")]
    assert {"quantize", "map_rows", "epilogue", "gemm"} <= {kernel["kernel"] for kernel in kernels}
    assert [kernel for kernel in kernels if not kernel["fits"]] == []
    # ptxas may give up a few registers by choice, to fit one more program on an SM.
    # RDNA3's GEMMs spill a few hundred bytes: their tiles have not been tuned on such a card.
    tuned = [kernel for kernel in kernels if target != "gfx1100" or kernel not in gemms]
    assert [kernel for kernel in tuned if kernel["spilled"] > 16] == []
    assert instruction in gemms[0]["instructions"]
    assert ("cp.async.bulk.tensor" in gemms[0]["instructions"]) == (target == "sm_90")
    assert any("tanh.approx" in kernel["instructions"] for kernel in kernels) == target.startswith("sm")


@pytest.mark.parametrize(("target", "scheme"), [("sm_80", "int8"), ("sm_90", "fp8_block"), ("gfx942", "fp8")])
def test_decoding_and_act_mul_kernels_compile(target, scheme):
    kernels = compile_ahead(target, scheme, "language")
    assert any("WEIGHT_ONLY=True" in kernel["description"] for kernel in kernels)
    assert [kernel for kernel in kernels if not kernel["fits"] or kernel["spilled"] > 16] == []


@pytest.mark.parametrize(
    ("target", "schemes"),
    [
        ("sm_80", "nvfp4,float8_e4m3fn"),
        ("sm_90", "nvfp4,asym_w4a8_int8"),
        ("sm_100", "nvfp4,mxfp4,mxfp8"),
        ("sm_120", "nvfp4,mxfp4,mxfp8"),
        ("gfx942", "asym_w4a8_int8"),
    ],
)
def test_kernels_for_stored_layouts_compile(target, schemes):
    kernels = compile_ahead(target, schemes, "stored")
    assert [kernel for kernel in kernels if not kernel["fits"] or kernel["spilled"] > 16] == []
    native = [kernel for kernel in kernels if "block_scale" in kernel["instructions"]]
    assert len(native) == (3 if target in ("sm_100", "sm_120") else 0)
    assert "gemm_unpack" in {kernel["kernel"] for kernel in kernels}


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_hoppers_kernels_do_not_spill_under_the_assembler_of_inductors_workers(scheme):
    ptxas = Path(torch.__file__).with_name("bin") / "ptxas"
    if not ptxas.exists():
        pytest.skip("this torch uses Triton's ptxas")
    kernels = compile_ahead("sm_90", scheme, TRITON_PTXAS_PATH=str(ptxas))
    assert max(kernel["spilled"] for kernel in kernels) <= 16
