"""Exact attention under a mask of keys, and with grouped queries: the blocks, the kernel and the passes."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from attention_inputs import heads
from candidates import EachCandidate
from helpers import DEVICE, Rewriter, assert_ran_on_kernels, compiled, fusions, sqnr
from torch.nn.attention import SDPBackend, sdpa_kernel

import qinductor
from qinductor import hardware
from qinductor.lowerings import hopper as hopper_lowerings
from qinductor.ops import attention, key_blocks
from qinductor.passes.analysis import nodes
from qinductor.passes.attention import exact

BF16, INF = torch.bfloat16, math.inf
LOWEST = torch.finfo(BF16).min
MASKED, GROUPED = {"masked attention": 1}, {"grouped attention": 1}
sdpa = F.scaled_dot_product_attention


@pytest.fixture
def short(monkeypatch):
    """The pass takes calls that are short enough to interpret."""
    monkeypatch.setattr(exact, "FEWEST_QUERIES", 16)


@pytest.fixture
def card(pretend):
    pretend(hardware.Target("sm_86", triton=(3, 6)))


def keeping(keys, *spans):
    """A boolean mask with a sample for each list of spans."""
    mask = torch.zeros(len(spans), 1, 1, keys, dtype=torch.bool)
    for sample, own in zip(mask, spans, strict=True):
        for start, stop in own:
            sample[..., start:stop] = True
    return mask


def additive(mask, dead, dtype=BF16):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, dead)


def reference(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        mask = mask.float() if mask.is_floating_point() else mask
        return sdpa(q.float(), k.float(), v.float(), mask, enable_gqa=True)


def assert_attends(actual, expected):
    """Row by row. A row of zeros must be one exactly."""
    empty = (expected == 0).all(-1)
    assert not actual[empty].any()
    assert sqnr(actual[~empty], expected[~empty], -1) > 40


def listed(blocks):
    count, *numbers = blocks.flatten().tolist()
    return numbers[:count]


def names(run):
    return [nodes.name_of(node) for node in run.graphs[-1].gm.graph.nodes]


PADDED = keeping(640, [(0, 77), (384, 640)])


@pytest.mark.parametrize(
    ("mask", "kept", "biased"),
    [
        (PADDED, [3, 4], [0]),
        *((additive(PADDED, dead), [3, 4], [0]) for dead in (-10000, -INF, LOWEST)),
        (additive(PADDED, -8000), [3, 4], [0, 1, 2]),
        (additive(PADDED, -10000, torch.float32) - 3, [], [0, 3, 4]),
        (keeping(300, [(0, 300)]), [0, 1], [2]),
        (keeping(300, [(0, 256)]), [0, 1], []),
        (keeping(256, []), [], []),
        (additive(keeping(256, []), -INF), [], []),
        (additive(keeping(256, []), -10000), [], [0, 1]),
        (additive(keeping(256, []), LOWEST), [], [0, 1]),
    ],
)
def test_a_mask_sorts_blocks_into_kept_biased_and_dead(mask, kept, biased):
    blocks = key_blocks.MASK_BLOCKS(mask)
    assert [listed(x) for x in blocks[:2]] == [kept, biased]
    q, k, v = heads(9, count=4), heads(mask.shape[-1]), heads(mask.shape[-1])
    actual = attention.attend(q, k, v, 32**-0.5, q.dtype, 0, None, None, None, *blocks)
    torch.testing.assert_close(actual, reference(q, k, v, mask), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("has_tma", "queries", "keys", "width", "dtype"),
    [
        (True, 20, 400, 32, BF16),
        (False, 20, 384, 32, torch.float16),
        pytest.param(True, 4608, 4608, 128, BF16, marks=pytest.mark.gpu),
        pytest.param(True, 1100, 1000, 64, torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_each_template_attends_under_a_mask_for_each_head(
    kernels, monkeypatch, has_tma, queries, keys, width, dtype
):
    if not has_tma:
        monkeypatch.setattr(type(hardware.target_of(kernels)), "has_tma", False)
    q = heads(queries, width, 2, 4, dtype, kernels)
    k, v = (heads(keys, width, 2, 2, dtype, kernels) for _ in range(2))
    spans = [(0, 77), (256, keys)], [(0, keys)], [(200, 201)], [(keys - 3, keys)], [], [], [], [(0, 128)]
    mask = additive(keeping(keys, *spans), -INF, torch.float32)
    mask[5], mask[6] = LOWEST, 3 * torch.randn(keys)
    mask = mask.view(2, 4, 1, keys).to(kernels)

    def op(site, q, k, v, *blocks):
        return attention.attend(q, k, v, width**-0.5, dtype, site, None, None, None, *blocks)

    monkeypatch.setattr(hopper_lowerings, "attention_choices", lambda *_: {})
    run = EachCandidate(monkeypatch, calls=2 + has_tma).compile(op)
    for actual in run(q, k, v, *key_blocks.MASK_BLOCKS(mask)):
        assert_attends(actual, reference(q, k, v, mask))


@pytest.mark.parametrize(("head", "dtype"), [(64, torch.float16), (128, BF16)])
def test_hopper_attends_under_a_mask_on_its_cuda_kernel(hopper, short, head, dtype):
    run = compiled(interleaved, dynamic=True, scheme="none")
    for queries, keys in ((20, 400), (130, 512)):
        q, k, v = (
            heads(n, head, 2, count, dtype, hopper) for n, count in ((queries, 4), (keys, 2), (keys, 2))
        )
        mask = keeping(keys, [(0, 77), (256, keys)], [(3, 30)]).to(hopper)
        assert_attends(run(q, k, v, mask), reference(q, k, v, mask))
    assert [kernel.choice.split()[0] for kernel in qinductor.report().kernels] == ["cuda"]


def interleaved(q, k, v, mask=None, **options):
    """As diffusers does it, before the heads are turned."""
    k, v = (x.transpose(1, 2).repeat_interleave(q.shape[1] // k.shape[1], dim=2) for x in (k, v))
    return sdpa(q, k.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3), mask, **options)


def expanded(q, k, v, mask=None, **options):
    """As transformers does it."""
    batch, count, keys, width = k.shape
    k, v = (x[:, :, None].expand(batch, count, q.shape[1] // count, keys, width) for x in (k, v))
    return sdpa(q, *(x.reshape(batch, -1, keys, width).contiguous() for x in (k, v)), mask, **options)


def declared(q, k, v, mask):
    return sdpa(q, k, v, attn_mask=mask.expand(-1, 1, q.shape[2], -1), enable_gqa=True)


def grouped(queries=20, keys=300, batch=1, device="cpu", dtype=BF16):
    sizes = ((queries, 4), (keys, 2), (keys, 2))
    return [heads(tokens, 32, batch, count, dtype, device) for tokens, count in sizes]


def test_one_graph_serves_every_length_and_mask_and_reads_no_dead_block(kernels, short):
    run = compiled(interleaved, dynamic=True, scheme="none")
    for queries, keys in ((20, 400), (5, 512)):
        q, k, v = grouped(queries, keys, 2, kernels)
        mask = additive(keeping(keys, [(0, 77), (256, keys)], [(3, 30)]), -10000).to(kernels)
        expected = reference(q, k, v, mask)
        k[:, :, 128:256] = v[:, :, 128:256] = torch.nan
        assert_attends(run(q, k, v, mask), expected)
    assert (fusions(), qinductor.report().graphs) == (MASKED | GROUPED, 1)
    assert [kernel.op for kernel in qinductor.report().kernels] == ["attend[mask]"]
    assert_ran_on_kernels()


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_mask():
    run = compiled(interleaved, scheme="none", mode="reduce-overhead")
    q, k, v = grouped(1024, 1024, device=DEVICE)
    for kept in (77, 300, 1, 512, 200):
        mask = keeping(1024, [(0, kept), (512, 1024)]).to(DEVICE)
        assert_attends(run(q, k, v, mask), reference(q, k, v, mask))
    assert fusions() == MASKED | GROUPED


@pytest.mark.parametrize(("function", "dynamic"), [(interleaved, False), (expanded, True), (declared, True)])
def test_masked_attention_reads_grouped_keys_where_they_are(card, function, dynamic):
    run, given = Rewriter(function, dynamic), (*grouped(1024, batch=2), keeping(300, [(0, 9)], [(5, 300)]))
    assert_attends(run(*given), reference(*given))
    assert run.fusions == MASKED | GROUPED
    assert not {"repeat_interleave", "reshape", "scaled_dot_product_attention"} & set(names(run))


def tiled(q, k, v, mask):
    k, v = (x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v))
    return sdpa(q, k, v, mask)


def uneven(q, k, v, mask):
    k, v = (x.repeat_interleave(torch.tensor([1, 3]), 1, output_size=4) for x in (k, v))
    return sdpa(q, k, v, mask)


def unequal(q, k, v, mask):
    return sdpa(q, k.repeat_interleave(2, 1), v[:, :1].repeat_interleave(4, 1), mask)


def along_tokens(q, k, v, mask):
    return sdpa(q[:, :2], *(x[:, :, :150].repeat_interleave(2, 2) for x in (k, v)), mask)


def source_written(q, k, v, mask):
    repeats = [x.repeat_interleave(2, 1) for x in (k, v)]
    v.neg_()
    return sdpa(q, *repeats, mask)


def copy_written(q, k, v, mask):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    v[:, 0].neg_()
    return sdpa(q, k, v, mask)


@pytest.mark.parametrize("function", [tiled, uneven, unequal, along_tokens, source_written, copy_written])
def test_other_copies_of_keys_are_kept(card, short, function):
    run, (q, k, v), mask = Rewriter(function), grouped(), keeping(300, [(0, 200)])
    assert_attends(run(q, k, v.clone(), mask), function(q.float(), k.float(), v.float(), mask))
    assert run.fusions == MASKED


def choosing(*backends):
    def function(q, mask):
        with sdpa_kernel(list(backends)):
            return sdpa(q, q, q, mask)

    return function


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, mask: sdpa(q, q, q, mask | mask.mT), "may differ between queries"),
        (lambda q, mask: sdpa(q, q, q, mask[..., :1]), "broadcast"),
        (lambda q, mask: sdpa(q.expand(2, -1, -1, -1), q, q, mask), "broadcast"),
        (lambda q, mask: sdpa(*[q.float()] * 3, mask), "float32"),
        (lambda q, mask: sdpa(q, q, q, mask, dropout_p=1.0), "dropout"),
        (lambda q, mask: sdpa(*[q[..., :24]] * 3, mask), "24 wide"),
        (choosing(SDPBackend.MATH), "chooses among torch's kernels"),
    ],
)
def test_other_masked_calls_stay_on_torchs_kernel_with_a_reason(card, short, function, reason):
    run, given = Rewriter(function), (heads(256, dtype=BF16), keeping(256, [(0, 200)]))
    assert torch.equal(run(*given), function(*given))
    (note,) = run.graphs[0].context.notes
    assert reason in note
    assert not run.fusions


def test_only_a_choice_that_rules_out_one_of_torchs_kernels_counts(card, short):
    given = heads(256, dtype=BF16), keeping(256, [(0, 200)])
    everything = choosing(*(getattr(SDPBackend, name) for name in exact._BACKENDS))
    narrow = choosing(SDPBackend.MATH)
    run = Rewriter(lambda q, mask: (everything(q, mask), narrow(q, mask), sdpa(q, q, q, mask)))
    run(*given)
    assert run.fusions == {"masked attention": 2}
    run = Rewriter(lambda q, mask: sdpa(q, q, q, mask))
    with sdpa_kernel(SDPBackend.MATH):
        run(*given)
    assert not run.fusions


@pytest.mark.parametrize(
    ("target", "queries", "keys"), [("cpu", 1024, 256), ("sm_90", 1, 2048), ("sm_90", 1024, 77)]
)
def test_a_cpu_decoding_and_a_short_prompt_stay_on_torchs_kernel(pretend, target, queries, keys):
    pretend(hardware.Target(target, triton=(3, 6)))
    run, given = Rewriter(declared), (*grouped(queries, keys), keeping(keys, [(0, 9)]))
    assert torch.equal(run(*given), declared(*given))
    assert not run.fusions
    assert not run.graphs[0].context.notes


def test_autocast_and_a_mask_of_two_dimensions(card, short):
    run, given = Rewriter(interleaved), grouped(dtype=torch.float32)
    mask = torch.randn(1, 300)
    with torch.autocast("cpu", BF16):
        actual = run(*given, mask)
    assert (actual.dtype, run.fusions) == (BF16, MASKED | GROUPED)
    assert_attends(actual, reference(*(x.to(BF16) for x in given), mask))


def test_a_card_without_fp8_still_skips_masked_keys(pretend, short):
    pretend(hardware.Target("sm_86", triton=(3, 6)))
    run = Rewriter(interleaved, attention="fp8")
    run(*grouped(), keeping(300, [(0, 200)]))
    assert run.fusions == MASKED | GROUPED


def test_every_step_of_a_schedule_that_attends_skips_dead_keys(kernels, short):
    def model(x, mask):
        return sdpa(x, x, x, mask) + 1

    x, mask = heads(256, count=1, dtype=BF16, device=kernels), keeping(256, [(0, 77)]).to(kernels)
    expected = model(x.float(), mask)[:, :, :128]
    x[:, :, 128:] = torch.nan
    run, schedule = compiled(model, scheme="none"), qinductor.SpikeSchedule(switch_pct=0.25)
    schedule.start(4)
    for index in range(4):
        with schedule.step(index):
            assert sqnr(run(x, mask)[:, :, :128], expected) > 40
    assert fusions() == MASKED | {"spike attention": 1, "cached attention": 1}


@pytest.mark.parametrize("function", [interleaved, expanded])
def test_torch_gets_grouped_keys_if_it_then_runs_the_same_kernel(card, function):
    run, given = Rewriter(function), grouped(300)
    assert torch.equal(run(*given, is_causal=True), function(*given, is_causal=True))
    assert run.fusions == GROUPED
    assert not {"repeat_interleave", "reshape"} & set(names(run))


def test_a_graph_that_only_loses_its_copies_is_the_one_that_is_compiled(card, monkeypatch):
    graphs = []
    monkeypatch.setattr("qinductor._torch.compile_fx", lambda gm, *_, **__: graphs.append(gm) or gm)
    compiled(interleaved, scheme="none")(*grouped())
    assert "repeat_interleave" not in graphs[0].code


@pytest.mark.parametrize("why", ["strided", "unaligned", "unfused", "chosen"])
def test_torch_keeps_the_copies_if_its_kernel_could_change(card, why):
    def function(q, wide):
        kv = {"strided": wide[..., ::2], "unaligned": wide[..., 1:33]}.get(why, wide[..., :32])
        with sdpa_kernel(SDPBackend.MATH) if why == "chosen" else nullcontext():
            return interleaved(q, kv, kv)

    run, given = Rewriter(function), (heads(20, count=4), heads(20, 64))
    with sdpa_kernel(SDPBackend.MATH) if why == "unfused" else nullcontext():
        assert torch.equal(run(*given), function(*given))
    assert not run.fusions
    assert names(run).count("scaled_dot_product_attention") == 1
