"""FLUX's blocks fall out of the small rules, whoever spelled them."""

import pytest
import torch
from helpers import Rewriter, assert_block_agrees, assert_ran_on_kernels, compiled, fusions
from models import flux_block

SPELLINGS = ["diffusers", "diffusers fused", "bfl", "comfyui"]
FUSIONS = {
    "single": {
        "norm+modulate+quantize": 1,
        "norm+rope": 2,
        "gelu+concat+quantize": 1,
        "gemm+gate+residual": 1,
    },
    "double": {"norm+modulate+quantize": 4, "norm+rope": 2, "gelu+quantize": 2, "gemm+gate+residual": 4},
}
SHARED = {("diffusers", "single"): 1, ("diffusers", "double"): 2, ("diffusers fused", "single"): 1}


def expected_fusions(spelling, kind):
    shared = SHARED.get((spelling, kind))
    return FUSIONS[kind] | ({"shared quantize": shared, "shared gemm": shared} if shared else {})


@pytest.mark.short
@pytest.mark.parametrize("kind", FUSIONS)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("heads", "head_dim", "dtype"), [(2, 32, torch.bfloat16), (3, 24, torch.float32)])
def test_every_fusion_fires(spelling, kind, heads, head_dim, dtype):
    block, arguments, residuals = flux_block(spelling, kind, heads, head_dim, dtype=dtype)
    run = Rewriter(block, scheme="int8")
    assert_block_agrees(run, block, arguments, residuals, 25)
    assert run.fusions == expected_fusions(spelling, kind)
    floats = [reason for reason in run.layers.values() if reason != "int8"]
    assert len(floats) == (1 if kind == "single" else 2)
    assert all(reason.startswith("modulation layer") for reason in floats)


@pytest.mark.parametrize("kind", FUSIONS)
@pytest.mark.parametrize("spelling", ["diffusers", "bfl", "comfyui"])
def test_every_fusion_fires_on_dynamic_shapes(spelling, kind):
    block, arguments, residuals = flux_block(spelling, kind, heads=1, head_dim=48, batch=3)
    run = Rewriter(block, dynamic=True, scheme="int8")
    assert_block_agrees(run, block, arguments, residuals, 25)
    assert run.fusions == expected_fusions(spelling, kind)


def test_a_single_block_is_six_ops():
    block, arguments, _ = flux_block("diffusers", "single")
    run = Rewriter(block, scheme="fp8")
    run(*arguments)
    assert run.ops == [
        ("quantize", "modulate(layer_norm(join(t0, t1, dim=-2), None, None, eps=1e-06), t2, t3)"),
        ("scaled_mm", "rescale(t0, t1, t2, t3)"),
        ("map_rows", "rope(rms_norm(t0, t1, eps=1e-06), t2, t3)"),
        ("map_rows", "rope(rms_norm(t0, t1, eps=1e-06), t2, t3)"),
        ("quantize", "concat(t0, gelu_tanh(t1))"),
        ("scaled_mm", "gate_residual(rescale(t0, t1, t2, t3), t4, join(t5, t6, dim=-2))"),
    ]


@pytest.mark.parametrize("kind", FUSIONS)
def test_the_parts_of_a_shared_gemm_are_read_where_they_lie(kind):
    block, arguments, _ = flux_block("diffusers", kind)
    run = Rewriter(block)
    run(*arguments)
    parts = run.graphs[0].gm.graph.find_nodes(op="call_method", target="narrow")
    assert len(parts) == (4 if kind == "single" else 6)
    assert not [user for part in parts for user in part.users if user.target == "clone"]


def test_a_double_block_norms_both_streams_in_its_rope_pass():
    block, arguments, _ = flux_block("diffusers", "double", text=9)
    run = Rewriter(block, scheme="fp8")
    run(*arguments)
    both = "rope(join(rms_norm(t0, t1, eps=1e-06), rms_norm(t2, t3, eps=1e-06), dim=-3), t4, t5)"
    assert [recipe for op, recipe in run.ops if op == "map_rows"] == [both, both]
    assert [op for op, _ in run.ops].count("scaled_mm") == 8


@pytest.mark.parametrize(
    ("spelling", "kind", "scheme", "dtype", "dynamic"),
    [
        pytest.param("diffusers", "single", "fp8", torch.bfloat16, False, marks=pytest.mark.short),
        ("diffusers", "double", "int8", torch.float16, True),
        ("bfl", "double", "fp8", torch.bfloat16, False),
        pytest.param("comfyui", "single", "int8", torch.float32, True, marks=pytest.mark.short),
    ],
)
def test_blocks_run_on_the_kernels(kernels, spelling, kind, scheme, dtype, dynamic):
    block, arguments, residuals = flux_block(
        spelling, kind, 2, 48, text=9, image=28, dtype=dtype, device=kernels
    )
    run = compiled(block, dynamic=dynamic, scheme=scheme)
    assert_block_agrees(run, block, arguments, residuals, 19 if scheme == "fp8" else 30)
    assert fusions() == expected_fusions(spelling, kind)
    assert_ran_on_kernels()
