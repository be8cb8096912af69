"""RoPEs that are respelled before they can be fused, and their near misses."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, sqnr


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


def test_a_width_that_is_only_capped_stays_dynamic():
    run = Rewriter(lambda x, y: x[:, : min(x.shape[1], 8)] * y.new_ones(8), dynamic=True)
    for width in (20, 21, 50):
        run(torch.randn(3, width), torch.randn(3))
    assert len(run.graphs) == 1
