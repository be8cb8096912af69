"""The public act-mul functions give AITER's bytes, by their definitions and on every kernel."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_ran_on_kernels
from safetensors import safe_open

import qinductor
from qinductor import functional, ops
from qinductor.ops import act_mul, codes, fused
from qinductor.ops.codes import QuantSpec


def vectors(name):
    with safe_open(Path(__file__).with_name("data") / f"aiter_{name}.safetensors", "pt") as file:
        cases, keys = json.loads(file.metadata()["cases"]), file.keys()
        for key in keys:
            case, part = key.split(".")
            cases[case][part] = file.get_tensor(key)
    return cases


@pytest.fixture(params=["eager", "compiled"])
def run(request, kernels):
    """Calls a function on tensors. Without a GPU, eager calls run the definitions."""

    def call(function, tensors):
        compiled = torch.compile(function, backend="qinductor", fullgraph=True)
        results = (function if request.param == "eager" else compiled)([x.to(kernels) for x in tensors])
        if request.param == "compiled":
            assert_ran_on_kernels()
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, results)

    return call


def differing(a, b):
    assert a.shape == b.shape
    return (a.view(torch.uint8) != b.view(torch.uint8)).sum().item()


@pytest.mark.short
def test_fp8_groups_are_aiters(run):
    cases = list(vectors("fp8_group").values())
    settings = [(case["activation"], case["group_size"], getattr(torch, case["dtype"])) for case in cases]
    results = run(
        lambda xs: [
            ops.act_mul_and_fp8_group_quant(x, *given) for x, given in zip(xs, settings, strict=True)
        ],
        [case["x"] for case in cases],
    )
    for case, (q, scale) in zip(cases, results, strict=True):
        assert q.dtype == getattr(torch, case["dtype"])
        torch.testing.assert_close(scale, case["scale"], rtol=1e-5, atol=0)
        # Other exp and erf functions may flip a code that lies at a tie, or the sign of a zero.
        assert (q.float() != case["q"].view(q.dtype).float()).sum() <= 1


def test_mxfp4_is_aiters(run):
    cases = list(vectors("mxfp4").values())
    settings = [
        (case["activation"], "even", case["shuffle"], case["scale_shuffle_padding"]) for case in cases
    ]
    results = run(
        lambda xs: [ops.act_mul_and_mxfp4_quant(x, *given) for x, given in zip(xs, settings, strict=True)],
        [case["x"] for case in cases],
    )
    for case, (q, scale) in zip(cases, results, strict=True):
        assert differing(q, case["q"]) == 0
        assert differing(scale, case["scale"].where(case.get("scale_valid", torch.tensor(True)), 127)) == 0


def test_silu_mul_rounds_twice_like_aiters(run):
    cases = list(vectors("silu_mul").values())
    for case, y in zip(
        cases, run(lambda xs: list(map(ops.fused_silu_mul, xs)), [c["x"] for c in cases]), strict=True
    ):
        a, b = case["x"].chunk(2, -1)
        expected = case.get("y", F.silu(a) * b)
        torch.testing.assert_close(y, expected)
        assert y.dtype == torch.float32 or (y != expected).float().mean() < 0.01


def test_any_leading_dimensions_no_rows_a_view_and_out(run):
    def function(tensors):
        x, empty, out = tensors
        quantized = [ops.act_mul_and_fp8_group_quant(y, "silu", 16) for y in (x.transpose(0, 1), empty)]
        only_scales = ops.act_mul_and_mxfp4_quant(x[0, 0], "gelu")[1]
        assert ops.fused_silu_mul(x, out) is out
        return (
            quantized,
            only_scales,
            ops.act_mul_and_mxfp4_quant(empty, "silu", shuffle=True),
            ops.fused_silu_mul(empty),
            out,
        )

    x = torch.randn(2, 3, 80)
    results = run(function, [x, torch.empty(4, 0, 80), torch.zeros(2, 3, 40)])
    shapes = [tuple(y.shape) for y in torch.utils._pytree.tree_leaves(results)]
    assert shapes == [
        (3, 2, 40),
        (3, 2, 3),
        (4, 0, 40),
        (4, 0, 3),
        (2,),
        (4, 0, 20),
        (0, 8),
        (4, 0, 40),
        (2, 3, 40),
    ]
    torch.testing.assert_close(results[-1], F.silu(x[..., :40]) * x[..., 40:])
    assert differing(results[1], ops.act_mul_and_mxfp4_quant(x, "gelu")[1][0, 0]) == 0


RULES = [
    (codes.FP4, {"group": 32, "mantissa": 0, "divisor": 3.5, "floor": 0.0}),
    (codes.FP4, {"group": 2, "mantissa": 0, "divisor": 4.0, "ties": -1, "amax_of_zeros": 4.0}),
    (codes.FP4, {"group": 16, "mantissa": 0, "divisor": 3.0, "ties": 1}),
    (torch.float8_e5m2, {"group": 4096, "mantissa": 0, "divisor": 32768.0}),
    (torch.float8_e4m3fnuz, {"group": 64, "mantissa": 0, "divisor": 128.0}),
    (torch.float8_e4m3fn, {"group": 128, "mantissa": 7, "offset": 1e-3}),
    (torch.int8, {"group": 1, "mantissa": 0, "divisor": 127.5, "low": -128}),
    (torch.int8, {"group": 2**20}),
]


@pytest.mark.parametrize("seed", range(len(RULES)))
def test_every_kernel_follows_the_rule(kernels, tile_kernels, seed):
    pick, (dtype, changes) = random.Random(seed).choice, RULES[seed]
    rule = QuantSpec.filling(dtype, **changes)
    width = 4400 if rule.group == 4096 else pick([200, 384, 2110])
    # Few bits make many ties, and the sizes reach down to the smallest codes.
    x = torch.randn(5, width, device=kernels).to(torch.float8_e4m3fn).float()
    x *= torch.randint(-20, 1, x.shape, device=kernels).exp2() ** torch.randint(2, x.shape, device=kernels)
    x[1], x[2, 7], x[3, -1] = 0, torch.nan, -torch.inf
    text, (expected, expected_scales) = rule.text, codes.quantize(x, dtype, rule)
    finite = [0, 1, 4]
    assert (
        not (expected_scales[2:4] != 255 if not rule.mantissa else expected_scales[2:4].isfinite())
        .all(1)
        .any()
    )
    for actual, scales in tile_kernels.compile(lambda site, x: fused.quantize([x], "t0", dtype, site, text))(
        x
    ):
        torch.testing.assert_close(scales, expected_scales, equal_nan=True, rtol=1e-6, atol=0)
        wrong = differing(actual.view(torch.uint8)[finite], expected.view(torch.uint8)[finite])
        assert wrong <= (0 if not rule.mantissa else width // 50)


BAD_CALLS = {
    "7": lambda x: ops.fused_silu_mul(x[:, :7]),
    "9": lambda x: ops.act_mul_and_fp8_group_quant(x[:, :9], "silu", 4),
    "half the width 6": lambda x: ops.act_mul_and_mxfp4_quant(x[:, :6], "silu"),
    "'relu'": lambda x: ops.act_mul_and_mxfp4_quant(x, "relu"),
    "'swish'": lambda x: ops.act_mul_and_fp8_group_quant(x, "swish", 4),
    "'ceil'": lambda x: ops.act_mul_and_mxfp4_quant(x, "silu", "ceil"),
    "power of two, not 6": lambda x: ops.act_mul_and_fp8_group_quant(x, "silu", 6),
    "not torch.int16": lambda x: ops.act_mul_and_fp8_group_quant(x, "silu", 4, torch.int16),
    "not torch.int32": lambda x: ops.fused_silu_mul(x.int()),
    r"out must be \(3, 8\)": lambda x: ops.fused_silu_mul(x, torch.empty(1, 8)),
}


@pytest.mark.parametrize("named", BAD_CALLS)
def test_a_bad_argument_is_named(named):
    with pytest.raises(ValueError, match=named):
        BAD_CALLS[named](torch.randn(3, 16))


def test_silu_mul_passes_gradients_on():
    x = torch.randn(3, 8, requires_grad=True)
    with torch.enable_grad():
        (actual,), (expected,) = (
            torch.autograd.grad(y.sum(), x) for y in (ops.fused_silu_mul(x), F.silu(x[:, :4]) * x[:, 4:])
        )
    assert torch.equal(actual, expected)


@pytest.fixture
def launching(kernels):
    """On a GPU the ops launch their kernels by themselves. This gives the CPU the same way."""
    library = torch.library.Library("qinductor", "IMPL")
    for op in act_mul.EXPANSIONS if kernels.type == "cpu" else ():
        library.impl(op, partial(functional._launch, op), "CPU")
    yield kernels
    library._destroy()


@pytest.mark.short
@pytest.mark.parametrize("backend", ["qinductor", "inductor"])
def test_under_any_backend_with_dynamic_sizes(launching, backend):
    def function(x, group):
        return qinductor.ops.act_mul_and_fp8_group_quant(x * 2, "gelu", group, torch.int8)

    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for rows in (3, 9):
        x = torch.randn(rows, 80, device=launching)
        torch.testing.assert_close(compiled(x, 16), function(x, 16))
    assert qinductor.report().fusions == ({"gelu+mul+quantize": 1} if backend == "qinductor" else {})


@torch._dynamo.config.patch(recompile_limit=2)
def test_eager_calls_compile_for_any_number_of_settings_and_leave_no_report(launching):
    torch._dynamo.utils.counters.clear()
    for group, rows in [(8, 2), (16, 2), (32, 2), (32, 5), (32, 9)]:
        x = torch.randn(rows, 64, device=launching)
        q, scale = ops.act_mul_and_fp8_group_quant(x, "silu", group, torch.int8)
        error = q * scale.repeat_interleave(group, 1) - F.silu(x[:, :32]) * x[:, 32:]
        assert (error.abs() <= 0.501 * scale.repeat_interleave(group, 1)).all()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 3
    assert not qinductor.report().graphs


@pytest.mark.short
@pytest.mark.slow
def test_the_definitions_under_inductor_keep_a_short_group_and_both_roundings():
    halves = torch.randn(30, 80).bfloat16()
    assert torch.equal(
        torch.compile(ops.fused_silu_mul, backend="qinductor")(halves), ops.fused_silu_mul(halves)
    )

    def function(x):
        return ops.act_mul_and_fp8_group_quant(x, "silu", 16, torch.int8), ops.act_mul_and_mxfp4_quant(
            x, "silu"
        )

    x = torch.randn(3, 80)
    torch.testing.assert_close(torch.compile(function, backend="qinductor")(x), function(x))
