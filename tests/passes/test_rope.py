"""RoPEs that are respelled before they can be fused, and their near misses."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, sqnr

from qinductor.ops import fused


def by_complex(x, cos, sin, turns=torch.complex):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(turns(cos, sin) * pairs).flatten(-2).type_as(x)


def by_stacking(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


def by_writing(x, cos, sin, lanes=(0, 1), between=lambda out, first: None):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    out, first = torch.empty_like(x), even * cos - odd * sin
    out[..., lanes[0] :: 2] = first
    between(out, first)
    out[..., lanes[1] :: 2] = even * sin + odd * cos
    return out


def the_other_way(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([odd * sin - even * cos, odd * cos + even * sin], -1).flatten(-2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("rope", "fuses"),
    [
        (by_complex, True),
        (by_stacking, True),
        (by_writing, True),
        (lambda *a: by_complex(*a, turns=lambda cos, sin: torch.complex(cos, sin).conj()), False),
        (lambda *a: by_complex(*a, turns=lambda cos, sin: torch.complex(cos.double(), sin.double())), False),
        (lambda *a: by_complex(*a, turns=lambda cos, sin: cos), False),
        (lambda *a: by_writing(*a, lanes=(1, 0)), False),
        (lambda *a: by_writing(*a, between=lambda out, first: first.zero_()), False),
        (lambda *a: by_writing(*a, between=lambda out, first: out[0].fill_(1)), False),
        (lambda x, cos, sin: by_stacking(x, cos[..., :1], sin[..., :1]), False),
        (the_other_way, False),
    ],
)
def test_spellings(rope, fuses, dynamic):
    def model(x, cos, sin):
        return rope(F.rms_norm(x, (16,), eps=1e-6), cos, sin)

    angles = torch.randn(5, 1, 8)
    arguments = torch.randn(2, 5, 3, 16), angles.cos(), angles.sin()
    run = Rewriter(model, dynamic=dynamic)
    actual, expected = run(*arguments), model(*arguments)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert sqnr(actual, expected) > 100
    assert run.fusions == ({"norm+rope": 1} if fuses else {})


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def by_columns(x, cos, sin):
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + swapped * sin.repeat_interleave(2, -1)


def by_updating(x, cos, sin, sign=1, between=lambda out: None):
    halves, cos, sin = x.unflatten(-1, (2, -1)).float(), cos.unsqueeze(-2), sin.unsqueeze(-2)
    out = halves * cos
    out[..., :1, :].addcmul_(-sin if sign > 0 else sin, halves[..., 1:, :])
    seen = between(out)
    out[..., 1:, :].addcmul_(sin, halves[..., :1, :])
    return out.flatten(-2) if seen is None else out.flatten(-2) + seen


def partly(rope, turned=slice(12), rest=slice(12, None)):
    return lambda x, cos, sin: torch.cat([rope(x[..., turned], cos[..., :6], sin[..., :6]), x[..., rest]], -1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", ["each head", "all heads", "all heads, which then come first"])
@pytest.mark.parametrize(
    ("rope", "fuses"),
    [
        (by_complex, True),
        (by_columns, True),
        (by_halves, True),
        (by_updating, True),
        (partly(by_halves), True),
        (partly(by_columns), True),
        (partly(by_halves, rest=slice(4)), False),
        (partly(by_halves, rest=slice(10, None)), False),
        (partly(by_halves, turned=slice(2, 14)), False),
        (lambda *a: by_updating(*a, sign=-1), False),
        (lambda *a: by_updating(*a, between=lambda out: out.sum()), False),
    ],
)
def test_norms_by_head_or_across_heads_and_partial_turns(rope, fuses, norm, dynamic):
    def model(x, weight, cos, sin):
        if norm == "each head":
            return rope(F.rms_norm(x.unflatten(-1, (3, 16)), (16,), weight[:16]), cos, sin)
        heads = F.rms_norm(x, (48,), weight).unflatten(-1, (3, 16))
        if norm == "all heads":
            return rope(heads, cos[:, :1], sin[:, :1])
        return rope(*(each.transpose(-2, -3) for each in (heads, cos, sin))).contiguous()

    angles = torch.randn(5, 3, 8)
    arguments = torch.randn(2, 5, 48), torch.randn(48), angles.cos(), angles.sin()
    for x in arguments:
        torch._dynamo.mark_static(x, -1)
    run = Rewriter(model, dynamic=dynamic)
    actual, expected = run(*arguments), model(*arguments)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert sqnr(actual, expected) > 100
    assert run.fusions == ({"norm+rope": 1} if fuses else {})


def test_a_rope_that_is_cast_behind_its_views_is_stored_in_the_narrow_type():
    def model(x, cos, sin):
        heads = F.rms_norm(x, (48,)).unflatten(-1, (3, 16)).transpose(1, 2)
        return by_updating(heads, cos, sin).transpose(1, 2).reshape(x.shape).bfloat16()

    arguments = torch.randn(2, 5, 48).bfloat16(), *torch.randn(2, 3, 5, 8)
    run = Rewriter(model)
    assert sqnr(run(*arguments), model(*arguments)) > 45
    (rope,) = run.graphs[0].gm.graph.find_nodes(op="call_function", target=fused.map_rows)
    assert rope.meta["example_value"].dtype == torch.bfloat16
    assert "as_row(t2, shape=(3, 2, 8))" in rope.args[1]


def test_a_width_that_is_only_capped_stays_dynamic():
    run = Rewriter(lambda x, y: x[:, : min(x.shape[1], 8)] * y.new_ones(8), dynamic=True)
    for width in (20, 21, 50):
        run(torch.randn(3, width), torch.randn(3))
    assert len(run.graphs) == 1


def test_tokens_that_a_norm_is_spread_over_stay_dynamic():
    run = Rewriter(
        lambda c, x: F.layer_norm(c, [8])[:, :, None].expand(-1, -1, x.shape[-1]) + x, dynamic=True
    )
    for tokens in (20, 21, 50):
        run(torch.randn(3, 8), torch.randn(3, 8, tokens))
    assert len(run.graphs) == 1


def test_a_partial_rope_on_an_odd_width_is_left_alone():
    def model(x, cos, sin):
        return partly(by_columns)(F.rms_norm(x, [17]), cos, sin)

    run, arguments = Rewriter(model), (torch.randn(5, 17), *torch.randn(2, 5, 6))
    torch.testing.assert_close(run(*arguments), model(*arguments))
    assert run.fusions == {}
