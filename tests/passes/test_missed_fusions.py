"""Where a fusion is missed, the report says why, and gives the line of the model's source."""

import linecache
import re

import pytest
import torch
import torch.nn.functional as F
from families import BLOCKS, MORE_BLOCKS, block_of
from helpers import Rewriter, compiled
from torch import nn

import qinductor


def notes(model, *arguments, **options):
    """With each line of source in the place of its file and number."""
    run = Rewriter(model, **options)
    run(*arguments)
    return [with_source(note) for note in dict.fromkeys(run.graphs[0].context.notes)]


def with_source(note):
    return re.sub(r"(\S+\.py):(\d+)", lambda at: f"<{linecache.getline(at[1], int(at[2])).strip()}>", note)


@pytest.fixture
def layer():
    return nn.Linear(64, 64)


@pytest.mark.short
def test_an_autocast_switch_is_named(layer):
    def model(x):
        y = F.gelu(x)
        with torch.autocast("cpu", enabled=False):
            return layer(y)

    compiled(model)(torch.randn(20, 64))
    (note,) = (note for note in qinductor.report().notes if "not fused" in note)
    assert f"note: {note}" in str(qinductor.report())
    assert with_source(note).endswith(
        "gelu+quantize is not fused at <y = F.gelu(x)>: "
        "an `autocast` switch lies in between, just before <return layer(y)>"
    )


def test_a_second_reader_is_named(layer):
    def model(x):
        y = F.layer_norm(x, [64])
        z = layer(y)
        return z * y.sum()

    assert notes(model, torch.randn(20, 64)) == [
        "norm+quantize is not fused at <y = F.layer_norm(x, [64])>: "
        "`sum` at <return z * y.sum()> also reads a value from within it"
    ]


def test_a_write_in_between_is_named(layer):
    def model(x, counter):
        y = F.gelu(x)
        counter.zero_()
        return layer(y)

    assert notes(model, torch.randn(20, 64), torch.ones(1)) == [
        "gelu+quantize is not fused at <y = F.gelu(x)>: "
        "`zero_` at <counter.zero_()> lies in between, and may write to a tensor or switch a mode"
    ]


def test_an_unknown_activation_is_named(layer):
    def model(x):
        y = F.softplus(x)
        return layer(y)

    assert notes(model, torch.randn(20, 64)) == [
        "softplus+quantize is not fused at <y = F.softplus(x)>: no prologue has a pattern for it"
    ]


def test_a_product_that_is_returned_keeps_its_gate_out(layer):
    def model(x, gate):
        y = layer(x)
        return x + gate * y, y

    assert notes(model, torch.randn(20, 64), torch.randn(64)) == [
        "gemm+gate+residual is not fused at <y = layer(x)>: the graph returns a value from within it"
    ]


@pytest.mark.parametrize("normed", [True, False])
def test_an_unknown_rope_is_named(layer, normed):
    def model(x, cos, sin):
        heads = layer(x).unflatten(-1, (2, 32))
        if normed:
            heads = F.rms_norm(heads, [32])
        q = heads * cos
        q = (q + heads.roll(1, -1) * sin).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q)

    (note,) = notes(model, torch.randn(1, 20, 64), *torch.randn(2, 20, 1, 32))
    assert note.startswith(
        "norm+rope is not fused at <heads = F.rms" if normed else "rope is not fused at <q"
    )
    assert note.endswith("`mul` at <q = heads * cos> matches no pattern of a RoPE")


@pytest.mark.parametrize("family", [*BLOCKS, *MORE_BLOCKS])
def test_no_familys_block_has_a_note(family):
    block, arguments, keywords = block_of(family)
    assert notes(lambda: block(*arguments, **keywords)) == []
