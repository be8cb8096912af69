"""Eight-bit attention as a model gets it: the calls that it takes, and what it makes of hard ones."""

import importlib.util
import math

import pytest
import torch
import torch.nn.functional as F
from attention_inputs import heads
from helpers import (
    Rewriter,
    assert_block_agrees,
    assert_ran_on_kernels,
    compiled,
    fusions,
    sqnr,
)
from models import flux_block
from torch.utils._pytree import tree_leaves

import qinductor
from qinductor import hardware
from qinductor.passes.analysis import nodes

sdpa = F.scaled_dot_product_attention
KINDS = {"int8": 27, "fp8": 22}  # and the dB that each reaches on noise


def attending(q, k, v):
    return sdpa(q, k, v)


def reference(q, k, v, *args, **kwargs):
    args = [x.float() if x.is_floating_point() else x for x in (q, k, v, *args)]
    return sdpa(*args, **kwargs)


def padding(keys, dead=-math.inf):
    mask = torch.zeros(2, 1, 1, keys)
    mask[0, ..., 40:260], mask[1, ..., -9:] = dead, dead
    return mask


# The sizes of q, k and v as (heads, tokens, width), the mask, and the other arguments.
CALLS = {
    "keys masked": ([(2, 50, 32)] + [(2, 300, 32)] * 2, lambda: padding(300) == 0, {}),
    "keys biased": ([(2, 50, 32)] + [(2, 300, 32)] * 2, lambda: padding(300, -1e4) + torch.randn(300), {}),
    "a mask for each head": (
        [(4, 50, 32)] + [(2, 90, 32)] * 2,
        lambda: torch.rand(4, 1, 90) < 0.5,
        {"enable_gqa": True},
    ),
    "a whole mask": ([(2, 70, 32)] + [(2, 150, 32)] * 2, lambda: torch.rand(70, 150) < 0.5, {}),
    "a whole bias": ([(2, 70, 32)] + [(2, 128, 32)] * 2, lambda: torch.randn(2, 2, 70, 128), {}),
    "causal groups": ([(4, 200, 32)] + [(1, 200, 32)] * 2, None, {"is_causal": True, "enable_gqa": True}),
    "causal, few keys": ([(1, 200, 32)] + [(1, 70, 32)] * 2, None, {"is_causal": True}),
    "8 wide": ([(2, 40, 8)] + [(2, 77, 8)] * 2, None, {}),
    "72 wide": ([(1, 40, 72)] + [(1, 140, 72)] * 2, None, {"scale": 0.2}),
    "160 wide": ([(1, 40, 160)] + [(1, 140, 160)] * 2, None, {}),
    "narrower values": ([(1, 40, 192), (1, 140, 192), (1, 140, 128)], None, {}),
    "256 wide": ([(1, 40, 256)] + [(1, 128, 256)] * 2, None, {}),
}


def call_of(name, device="cpu", dtype=torch.float32):
    sizes, mask, options = CALLS[name]
    given = [heads(tokens, width, 2, count, dtype, device) for count, tokens, width in sizes]
    masks = [x.to(device, dtype if x.is_floating_point() else None) for x in ([mask()] if mask else [])]
    return lambda *given: sdpa(*given, **options), [*given, *masks], reference(*given, *masks, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_every_form_of_call_is_taken(name, kind):
    function, given, expected = call_of(name)
    run = Rewriter(function, attention=kind)
    assert KINDS[kind] < sqnr(run(*given), expected) < 60
    assert run.fusions == {f"{kind} attention": 1}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_every_form_of_call_runs_on_the_kernels(kernels, name, kind):
    function, given, expected = call_of(name, kernels, torch.bfloat16)
    actual = compiled(function, dynamic=kind == "int8", attention=kind)(*given)
    assert sqnr(actual, expected) > KINDS[kind] - 1
    assert sqnr(actual, expected, (1, 3)) > KINDS[kind] - 10
    assert_ran_on_kernels()


def test_one_graph_takes_every_length():
    run = Rewriter(lambda q, k, keep: sdpa(q, k, k, keep), dynamic=True, attention="int8")
    for queries, keys in ((150, 300), (260, 384), (129, 700)):
        q, k, keep = heads(queries), heads(keys), torch.rand(1, 1, 1, keys) < 0.9
        assert sqnr(run(q, k, keep), sdpa(q, k, k, keep)) > KINDS["int8"]
    assert len(run.graphs) == 1


def test_repeated_keys_are_quantized_once():
    def function(q, k, v):
        return sdpa(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1))

    run, given = Rewriter(function, attention="int8"), (heads(40, count=6), heads(40), heads(40))
    assert sqnr(run(*given), function(*given)) > KINDS["int8"]
    assert "repeat_interleave" not in map(nodes.name_of, run.graphs[0].gm.graph.nodes)


WIDTHS = [32, pytest.param(128, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("kind", "rows"), [("int8", 1), pytest.param("fp8", 20, marks=pytest.mark.slow)])
def test_a_row_with_no_key_gives_what_torch_gives(kernels, kind, rows, width):
    run = compiled(lambda *given: sdpa(*given), attention=kind)
    q, k, v = (heads(tokens, width, 3, 1, device=kernels) for tokens in (20, 140, 140))
    mask = torch.zeros(3, 1, rows, 140, device=kernels)
    mask[0], mask[1], mask[2, ..., :130] = -math.inf, torch.finfo().min, -math.inf
    actual = run(q, k, v, mask)
    assert not actual[0].any()
    assert sqnr(actual[1], v[1].mean(1, keepdim=True).expand_as(actual[1])) > 22
    assert sqnr(actual[2], sdpa(q[2], k[2, :, 130:], v[2, :, 130:])) > KINDS[kind]


@pytest.mark.parametrize("repeats", [(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 50, 1)])
def test_what_the_padding_holds_costs_no_accuracy(repeats):
    q, k, v, keep = heads(50, batch=2), heads(300, batch=2) + 9, heads(300, batch=2), padding(300) == 0
    run, mask = Rewriter(lambda *given: sdpa(*given), attention="int8"), keep.repeat(repeats)
    assert torch.equal(run(q, k, v, mask), run(q, k.where(keep.mT, 1e4), v.where(keep.mT, torch.nan), mask))
    assert sqnr(run(q, k, v, mask), sdpa(q, k, v, mask)) > KINDS["int8"]
    assert run.graphs[0].context.notes == []


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_extreme_values_stay_finite_and_close(kernels, kind, width):
    run = compiled(attending, attention=kind)
    q, k, v = (
        heads(tokens, width, count=1, dtype=torch.float16, device=kernels) for tokens in (64, 512, 512)
    )
    v = 5e4 + 3e3 * v
    assert sqnr(run(q, k, v), reference(q, k, v), -1) > 30
    # Scores of 1e8 pick one key, which need not be the same one.
    assert sqnr(run(1e4 * q, 1e4 * k, v), reference(q, k, v), -1) > 10
    assert sqnr(run(0 * q, 0 * k, v), reference(0 * q, k, v), -1) > 30
    assert_ran_on_kernels()


def test_int8_outlasts_outlier_channels_and_an_outlier_query():
    q, k, v = torch.randn(3, 1, 2, 256, 64)
    q[..., 5], k[..., 5], q[:, :, 0] = q[..., 5] / 20, k[..., 5] * 20, 1000
    actual = Rewriter(attending, attention="int8")(q, k, v)
    assert sqnr(actual[:, :, 1:], sdpa(q, k, v)[:, :, 1:]) > 28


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


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_reaches_the_result_and_no_other_head(kernels, kind, width):
    run = compiled(attending, attention=kind)
    for spoiled in range(3):
        given = [heads(20, width, device=kernels) for _ in range(3)]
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
    ("kind", "scheme", "count", "image"),
    [("int8", "none", 1, 20), *(pytest.param(kind, "int8", 2, 128, marks=pytest.mark.gpu) for kind in KINDS)],
)
def test_a_double_block_runs_on_the_kernels(hopper, kind, scheme, count, image):
    block, arguments, residuals = flux_block("diffusers", "double", count, 128, 1, 8, image, device=hopper)
    assert_block_agrees(compiled(block, scheme=scheme, attention=kind), block, arguments, residuals, 20)
    assert fusions()[f"{kind} attention"] == 1
    assert_ran_on_kernels()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q: sdpa(q, q, q, dropout_p=1.0), "it has dropout"),
        (lambda q: sdpa(q[:, :1], q, q), "its operands are broadcast"),
        (lambda q: sdpa(q[..., :20], q[..., :20], q), "its heads are 20 wide"),
        (lambda q: sdpa(q, q, q.repeat(1, 1, 1, 9)), "its heads are 288 wide"),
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
    (warning,) = run.graphs[0].context.warnings
    assert warning == 'attention stays in float: sm_80 does not multiply FP8. Use attention="int8".'

    run = Rewriter(attending, attention="int8")
    assert 35 < sqnr(run(q, q, q), sdpa(q, q, q)) < 60  # its values are float16
