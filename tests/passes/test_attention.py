"""FP8 and block-sparse attention: the definitions, the kernels and the pass."""

import importlib.util
import math

import pytest
import torch
import torch.nn.functional as F
from attention_inputs import heads, select
from candidates import EachCandidate
from helpers import (
    DEVICE,
    Rewriter,
    assert_block_agrees,
    assert_ran_on_kernels,
    compiled,
    compiler_log,
    fusions,
    sqnr,
)
from models import flux_block
from torch.utils._pytree import tree_leaves

import qinductor
from qinductor import hardware
from qinductor.cuda.sm90 import attention as cuda_attention
from qinductor.cuda.sm90 import gemm
from qinductor.ops import attention
from qinductor.ops.attention import LOG2_E
from qinductor.passes.analysis import nodes

FP8 = torch.float8_e4m3fn
sdpa = F.scaled_dot_product_attention


def wanted_blocks(q, k, tau, cap_pct, text):
    """The rule as the docs give it, for one head."""
    keys = k.double().split(128)
    holds_text = [
        128 * at < text[0] or 128 * at + len(block) > len(k) - text[1] for at, block in enumerate(keys)
    ]
    for row, block in enumerate(q.double().split(128)):
        shares = [len(b) * math.exp(block.mean(0) @ b.mean(0) / q.shape[1] ** 0.5) for b in keys]
        best = sorted(range(len(keys)), key=lambda at: -shares[at])[: int(round(cap_pct * len(keys), 6))]
        kept = {row, *(at for at in best if shares[at] >= tau * max(shares))}
        yield [at for at in range(len(keys)) if at in kept or holds_text[at] or holds_text[row]]


@pytest.mark.parametrize(
    ("tokens", "tau", "cap_pct", "text"),
    [
        (2560, 0.0, 0.45, (0, 0)),
        (1100, 0.05, 0.45, (130, 0)),
        (1153, 0.5, 1.0, (0, 77)),
        (700, 1.0, 0.01, (128, 60)),
        (90, 0.05, 0.45, (0, 0)),
    ],
)
def test_blocks_are_chosen_by_the_rule_and_attended_as_under_a_mask(tokens, tau, cap_pct, text):
    centres = torch.randn(2, 1, 2, tokens // 128 + 1, 32).repeat_interleave(128, 3)[..., :tokens, :]
    q, k, v = heads(tokens) + 2 * centres[0], heads(tokens) + centres[1], heads(tokens)
    kept = select(q, k, tau, cap_pct, text)
    mask = torch.zeros(1, 2, tokens, tokens, dtype=torch.bool)
    for head in range(2):
        for row, wanted in enumerate(wanted_blocks(q[0, head], k[0, head], tau, cap_pct, text)):
            count, *numbers = kept[0, head, row].tolist()
            assert numbers[:count] == wanted
            for at in wanted:
                mask[0, head, 128 * row : 128 * row + 128, 128 * at : 128 * at + 128] = True
    assert mask.all() == (tokens < 128)
    assert sqnr(attention.attend(q, k, v, 32**-0.5, q.dtype, 0, kept=kept), sdpa(q, k, v, mask)) > 110


def test_every_block_is_kept_at_the_widest_settings_even_among_equals():
    for q in (heads(600), torch.zeros(1, 2, 600, 32), 1e5 * heads(600)):
        assert (select(q, q, tau=0, cap_pct=1) == torch.tensor([5, 0, 1, 2, 3, 4])).all()


def operands(q, k, v, codes):
    """The arguments of ``attend`` before its site, and its scales."""
    scale = q.shape[-1] ** -0.5
    if not codes:
        return (q, k, v, scale, q.dtype), (None, None, None)
    parts = zip((q.float() * scale * LOG2_E, k, v), (False, False, True), strict=True)
    quantized, scales = zip(
        *(attention.quantize_blocks([x], "t0", FP8, last, 0) for x, last in parts), strict=True
    )
    return (*quantized, 1 / LOG2_E, q.dtype), scales


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


# The interpreter takes a second for every few tiles.
BIG = [
    pytest.param(*case, marks=pytest.mark.gpu)
    for case in (
        (True, False, 4608, 4608, 128, 4, torch.bfloat16, False),
        (True, True, 4301, 4301, 128, 4, torch.float16, True),
        (True, False, 77, 1, 128, 3, torch.float32, False),
        (True, True, 1024, 1024, 64, 3, torch.bfloat16, False),
        (False, True, 4608, 4608, 128, 4, torch.bfloat16, False),
        (False, True, 1370, 1370, 64, 3, torch.float16, True),
    )
]


@pytest.mark.parametrize(
    ("codes", "sparse", "queries", "keys", "width", "count", "dtype", "dynamic"),
    [
        (True, False, 70, 256, 64, 1, torch.bfloat16, False),
        (True, True, 300, 300, 32, 1, torch.float32, True),
        (False, True, 290, 290, 32, 1, torch.float16, False),
        *BIG,
    ],
)
def test_each_kernel_attends(
    kernels, monkeypatch, codes, sparse, queries, keys, width, count, dtype, dynamic
):
    q, k, v = (heads(tokens, width, 2, count, dtype, kernels) for tokens in (queries, keys, keys))
    (*tensors, scale, _), scales = operands(q, k, v, codes)
    rest = (*scales, select(q, k, cap_pct=0.5, text=(0, 5)) if sparse else None)
    for x in (q, k, *tensors[:2]) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 2)
    for x in (*scales[:3], rest[3], tensors[2]) if dynamic else ():
        for dim in () if x is None else (2, 3)[: 1 + (x is rest[3])]:
            torch._dynamo.mark_dynamic(x, dim)

    def op(site, q, k, v, *rest):
        return attention.attend(q, k, v, scale, dtype, site, *rest)

    expected = op(0, *tensors, *rest)
    run = EachCandidate(monkeypatch, calls=4).compile(op, dynamic=None)
    for actual in run(*tensors, *rest):
        assert strides(actual) == strides(expected)
        # The kernels round the softmax's weights, and the definition does not.
        assert sqnr(actual, expected) > (29 if codes else 45)
        assert sqnr(actual, expected, -1) > (22 if codes else 40)


@pytest.mark.parametrize(("tokens", "width"), [(200, 32), (128, 128)])
def test_each_kernel_pools_and_quantizes_blocks(row_kernels, kernels, tokens, width):
    x = heads(tokens, width, batch=2, dtype=torch.bfloat16, device=kernels)
    x[0, 0, :128], x[1, 1, -1, 3] = 0, 1e5

    def op(site, x):
        given = ([x], "times(t0, factor=0.5)")
        plain, transposed = (
            attention.quantize_blocks(*given, FP8, last, 3 * site + last) for last in (False, True)
        )
        return attention.pool(*given, 3 * site + 2), *plain, *transposed

    sums, *quantized = op(0, x)
    for actual in row_kernels.compile(op)(x):
        torch.testing.assert_close(actual[0], sums, atol=1e-4, rtol=1e-5)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(actual[1:], quantized, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_cuda_kernel_compiles_without_spills_or_stalls(dtype):
    if why := gemm.why_unavailable(hardware.Target("sm_90")):
        pytest.skip(why)
    log = compiler_log(cuda_attention.source(dtype))
    assert "0 bytes spill stores" in log
    assert "serialized" not in log


def attending(q, k, v):
    return sdpa(q, k, v)


@pytest.mark.parametrize("width", [32, pytest.param(128, marks=pytest.mark.gpu)])
def test_values_near_1e5_over_1024_keys_stay_finite_and_close(kernels, width):
    run = compiled(attending, attention="fp8")
    q, k, v = (
        heads(tokens, width, count=1, dtype=torch.bfloat16, device=kernels) for tokens in (64, 1024, 1024)
    )
    v = 1e5 + 1e4 * v
    assert sqnr(run(q, k, v), sdpa(q.float(), k.float(), v.float()), -1) > 30
    # Scores of 1e10 pick one key, which need not be the same one.
    assert sqnr(run(1e5 * q, 1e5 * k, v), sdpa(q, k, v), -1) > 10
    assert_ran_on_kernels()


@pytest.mark.parametrize(
    ("keys", "width"),
    [(1024, 32), *(pytest.param(16384, width, marks=pytest.mark.gpu) for width in (64, 128))],
)
def test_a_heavy_key_and_many_light_ones_keep_their_weights(kernels, monkeypatch, keys, width):
    """One key has half of each row's weight, and the others share the rest."""
    q, k = (torch.zeros(1, 1, tokens, width, device=kernels) for tokens in (64, keys))
    q[..., 0], k[..., 0, 0] = 1, math.log(keys) * width**0.5
    (*tensors, scale, dtype), scales = operands(q, k, 1 + torch.randn_like(k) / 8, codes=True)

    def op(site, q, k, v, *scales):
        return attention.attend(q, k, v, scale, dtype, site, *scales)

    for actual in EachCandidate(monkeypatch, calls=4).compile(op)(*tensors, *scales):
        assert sqnr(actual, op(0, *tensors, *scales)) > 38


@pytest.mark.gpu
def test_the_cuda_kernel_repeats_its_bits():
    if why := gemm.why_unavailable(hardware.target_of(DEVICE)):
        pytest.skip(why)
    q, k, v = (heads(2500, 128, 2, 12, torch.bfloat16, "cuda") for _ in range(3))
    (*tensors, _, _), scales = operands(q, k, v, codes=True)
    for kept in (None, select(q, k, text=(256, 0))):
        first = cuda_attention.attend(*tensors, *scales, kept, out=torch.empty_like(q))
        for _ in range(500):
            assert torch.equal(cuda_attention.attend(*tensors, *scales, kept, out=torch.empty_like(q)), first)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("cudnn"), reason="needs nvidia-cudnn-frontend")
@pytest.mark.parametrize(("queries", "keys", "width"), [(1024, 1024, 64), (300, 1370, 64)])
def test_cudnn_attends(monkeypatch, queries, keys, width):
    monkeypatch.setattr("qinductor.cuda.cudnn._FEWEST_TOKENS", 300)
    q, k, v = (heads(tokens, width, 2, 3, torch.bfloat16, "cuda") for tokens in (queries, keys, keys))
    assert sqnr(compiled(attending, attention="fp8")(q, k, v), sdpa(q, k, v)) > 22
    assert "qinductor::attend_cudnn" in [kernel.choice for kernel in qinductor.report().kernels], (
        qinductor.report()
    )


def test_what_all_keys_share_costs_no_accuracy():
    q, k, v = heads(200), heads(300) + 30 * torch.randn(32), heads(300)
    run = Rewriter(attending, attention="fp8")
    assert 25 < sqnr(run(q, k, v), sdpa(q, k, v)) < 60
    assert run.fusions == {"fp8 attention": 1}


def test_a_nan_reaches_the_result_and_no_other_head(kernels):
    run = compiled(attending, attention="fp8")
    for spoiled in range(3):
        given = [heads(20, device=kernels) for _ in range(3)]
        given[spoiled][0, 0, 5, 7] = torch.nan
        result = run(*given)
        assert not result[0, 0, 5, 7].isfinite()
        assert sqnr(result[0, 1], sdpa(*given)[0, 1]) > 22


def values_are_read(node):
    is_tensor = any(map(torch.is_tensor, tree_leaves(nodes.value(node))))
    return node.op == "output" or (is_tensor and any(map(values_are_read, node.users)))


@pytest.mark.parametrize(
    ("spelling", "kind", "dynamic"),
    [
        pytest.param("diffusers", "double", False, marks=pytest.mark.short),
        ("diffusers", "single", True),
        ("bfl", "double", True),
        ("comfyui", "single", False),
    ],
)
def test_the_norm_and_rope_of_q_move_into_the_pass_that_quantizes_it(spelling, kind, dynamic):
    block, arguments, residuals = flux_block(spelling, kind, image=140, dtype=torch.float32)
    run = Rewriter(block, dynamic, scheme="none", attention="fp8")
    assert_block_agrees(run, block, arguments, residuals, 22)
    assert run.fusions["fp8 attention"] == 1
    recipes = [recipe for op, recipe in run.ops if op == "quantize_blocks"]
    assert ["rope" in recipe and "rms_norm" in recipe for recipe in recipes] == [True, False, False]
    # Only k's are left. A dynamic graph also keeps q's for its sizes, and Inductor drops that.
    graph = run.graphs[0].gm.graph
    rows = graph.find_nodes(op="call_function", target=torch.ops.qinductor.map_rows.default)
    assert sum(map(values_are_read, rows)) == 1


@pytest.mark.parametrize(
    ("scheme", "count", "image"), [("none", 1, 20), pytest.param("int8", 2, 128, marks=pytest.mark.gpu)]
)
def test_a_double_block_runs_on_the_kernels(hopper, scheme, count, image):
    block, arguments, residuals = flux_block("diffusers", "double", count, 128, 1, 8, image, device=hopper)
    assert_block_agrees(compiled(block, scheme=scheme, attention="fp8"), block, arguments, residuals, 20)
    assert fusions()["fp8 attention"] == 1
    assert_ran_on_kernels()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q: sdpa(q, q, q, q[0, 0, :, :1] > -9), "it has a mask"),
        (lambda q: sdpa(q, q, q, is_causal=True), "it is causal"),
        (lambda q: sdpa(q, q, q, dropout_p=1.0), "it has dropout"),
        (lambda q: sdpa(q, q[:, :1], q[:, :1], enable_gqa=True), "its queries share keys"),
        (lambda q: sdpa(q[..., :24], q[..., :24], q), "its heads are 24 and 32 wide"),
        (lambda q: sdpa(q[0], q[0], q[0]), "not [batch, heads, tokens, width]"),
        (lambda q: sdpa(q, q[:, :, :77], q[:, :, :77]), "fewer than 128 queries or keys"),
        (lambda q: sdpa(q, q, q, scale=-1.0), "not a positive constant"),
        (lambda q: sdpa(q.double(), q.double(), q.double()), "not plain floats"),
        (lambda q: q.softmax(-1), "finds no call"),
    ],
)
def test_what_no_kernel_takes_stays_exact_with_a_reason(function, reason):
    run, q = Rewriter(function, attention="fp8", min_features=1024), heads(130)
    assert torch.equal(run(q), function(q))
    (note,) = run.graphs[0].context.notes
    assert reason in note


def test_attention_that_is_trained_stays_exact():
    run, q = Rewriter(attending, attention="fp8"), heads(130).requires_grad_()
    with torch.enable_grad():
        assert torch.equal(run(q, q, q), sdpa(q, q, q))
    assert run.graphs[0].context.notes == ["attention stays exact: gradients pass through it"]


def test_a_card_without_fp8_is_told(pretend):
    pretend(hardware.Target("sm_80", triton=(3, 6)))
    run, q = Rewriter(attending, attention="fp8"), heads(130)
    assert torch.equal(run(q, q, q), sdpa(q, q, q))
    assert run.graphs[0].context.warnings == ["attention stays in float: sm_80 does not multiply FP8."]
