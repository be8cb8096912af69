"""Attention reads the values of two streams where their GEMMs wrote them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from families import block_of, on
from helpers import Rewriter, assert_block_agrees, assert_ran_on_kernels, assert_rows_close, compiled, sqnr
from models import flux_block
from torch import nn
from torch.utils._pytree import tree_leaves

from qinductor.lowerings import gemm, select, zero_copy


@pytest.fixture
def zero_copies():
    """How many concatenations were lowered without a copy."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        mock.patch.object(
            zero_copy, "_allocate_end_to_end", wraps=zero_copy._allocate_end_to_end
        ) as allocate,
    ):
        yield lambda: allocate.call_count


def heads(x):
    return x.unflatten(-1, (2, 16)).transpose(1, 2)


class Streams(nn.Module):
    """Attention over the last 32 columns of each stream's projection."""

    def __init__(self, widths=(96, 96)):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, width) for width in widths)

    def forward(self, q, *streams):
        projected = [project(x) for project, x in zip(self.projections, streams, strict=True)]
        return self.attend(q, torch.cat([heads(self.part(y)) for y in projected], -2), projected)

    def part(self, y):
        return y[..., -32:]

    def attend(self, q, v, projected):
        return F.scaled_dot_product_attention(q, v, v)


def check(model, device, tokens=(9, 70), batch=1, run=None, scheme="int8"):
    like = {"device": device, "dtype": torch.bfloat16}
    model.to(**like)
    arguments = [
        8 * torch.randn(batch, 2, 50, 16, **like),
        *(torch.randn(batch, n, 64, **like) for n in tokens),
    ]
    actual = (compiled(model, scheme=scheme) if run is None else run)(*arguments)
    expected = Rewriter(model, scheme=scheme)(*arguments)
    for ours, theirs in zip(*map(tree_leaves, (actual, expected)), strict=True):
        assert_rows_close(ours.flatten(), theirs.flatten(), 28)
    assert_ran_on_kernels()


@pytest.mark.short
def test_any_number_of_streams_of_any_length_are_not_copied(kernels, zero_copies):
    model = Streams((96, 96, 96))
    run = compiled(model, dynamic=True, scheme="int8")
    check(model, kernels, (9, 70, 3), run=run)
    check(model, kernels, (41, 5, 23), run=run)
    assert zero_copies() == 1


@pytest.mark.parametrize("spelling", ["diffusers", "bfl", "comfyui"])
def test_a_double_blocks_values_are_not_copied(kernels, zero_copies, spelling):
    block, arguments, residuals = flux_block(spelling, "double", 1, 32, batch=1, device=kernels)
    assert_block_agrees(compiled(block, scheme="int8"), block, arguments, residuals, 30)
    assert zero_copies() == 1


@pytest.mark.parametrize("kernel", ["torch._", "triton tma"])
def test_each_kind_of_gemm_writes_to_its_place(kernels, zero_copies, monkeypatch, kernel):
    def only_that_kind(name, recipe, candidates, *rest):
        offered = [item for item in candidates.items() if item[0].startswith(kernel)]
        return select.select(name, recipe, dict(offered), *rest) if offered else pytest.skip(f"no {kernel}")

    monkeypatch.setattr(gemm, "select", only_that_kind)
    check(Streams(), kernels, (67, 70), scheme="fp8" if kernels.type == "cuda" else "int8")
    assert zero_copies() == 1


class Cached(nn.Module):
    """Cached keys and values come before those of the projection."""

    def __init__(self, values=2):
        super().__init__()
        self.qkv, self.values = nn.Linear(64, 96), values

    def forward(self, _, cache, x):
        parts = self.qkv(x).chunk(3, -1)
        k, v = (
            torch.cat([heads(old), heads(parts[at])], -2)
            for old, at in zip(cache.chunk(2, -1), (1, self.values), strict=True)
        )
        return F.scaled_dot_product_attention(heads(parts[0]), k, v)


@pytest.mark.parametrize(
    ("values", "cached", "expected"),
    [
        pytest.param(2, 9, 2, marks=pytest.mark.short, id="a short prefix"),
        pytest.param(2, 71, 0, id="a long prefix"),
        pytest.param(1, 9, 0, id="two prefixes for the same columns"),
    ],
)
def test_only_a_cached_prefix_is_copied(kernels, zero_copies, values, cached, expected):
    model = Cached(values)
    run = compiled(model, dynamic=True, scheme="int8")
    check(model, kernels, (cached, 70), run=run)
    check(model, kernels, (3, 45), run=run)
    assert zero_copies() == expected


class SharedByHeads(Cached):
    def forward(self, q, cache, x):
        shared = self.qkv(x)[:, None, :, :16].expand(-1, 2, -1, -1)
        keys = torch.cat([heads(cache[..., :32]), shared], -2)
        return F.scaled_dot_product_attention(q, keys, keys)


def test_heads_that_share_their_keys_keep_their_own_prefixes(kernels, zero_copies):
    check(SharedByHeads(), kernels, (9, 20))
    assert zero_copies() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("family", "expected"), [("Qwen-Image", 3), ("Qwen-Image 2.1", 2)])
def test_heads_that_are_turned_before_they_are_joined_are_not_copied(kernels, zero_copies, family, expected):
    block, args, kwargs = on(kernels, *block_of(family))
    if cache := kwargs.get("layer_cache"):
        cache.k, cache.v = cache.k[:, :20].clone(), cache.v[:, :20].clone()
    outputs = [tree_leaves(run(*args, **kwargs)) for run in (compiled(block, scheme="int8"), block)]
    assert min(map(sqnr, *outputs)) > 35
    assert zero_copies() == expected


class Unaligned(Streams):
    def part(self, y):
        return y[..., 3:35]


class ShortOfTheEnd(Streams):
    def part(self, y):
        return y[:, :-2, :32]


class Overwritten(Streams):
    def attend(self, q, v, projected):
        projected[0][:, torch.arange(4, device=q.device)] = 7
        return F.scaled_dot_product_attention(q, v, v), projected[0].sum(1)


class Returned(Streams):
    def attend(self, q, v, projected):
        return F.scaled_dot_product_attention(q, v, v), v


class Restrided(Streams):
    def attend(self, q, v, projected):
        v = v.as_strided((1, 2, 20, 16), (640, 320, 16, 1))
        return F.scaled_dot_product_attention(q, v, v)


class Masked(Streams):
    """The second stream's length depends on the first GEMM's result."""

    def forward(self, q, x, y):
        first = self.projections[0](x)
        keep = F.pad(F.linear(first, self.projections[0].weight.t())[0, :, 0].isfinite(), (0, 11))
        y = y[:, keep]
        torch._check(y.shape[1] > 1)
        return self.attend(
            q, torch.cat([heads(self.part(z)) for z in (first, self.projections[1](y))], -2), ()
        )


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        pytest.param(Streams, 2, id="a batch"),
        pytest.param(lambda: Streams((96, 64)), 1, id="unequal widths"),
        *((model, 1) for model in (Unaligned, ShortOfTheEnd, Overwritten, Returned, Restrided, Masked)),
    ],
)
def test_a_near_miss_is_copied(kernels, zero_copies, make, batch):
    check(make(), kernels, (9, 20), batch)
    assert zero_copies() == 0
