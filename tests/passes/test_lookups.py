"""Modulation that is picked for each token is read out of its table."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, assert_ran_on_kernels, compiled, fusions, sqnr
from torch import nn


def written_meanwhile(table, index):
    rows = table[index]
    table.mul_(2)
    return rows


LOOKUPS = {
    "index_select": (lambda table, index: table.index_select(0, index), True),
    "index_select in a batch": (lambda table, index: table.view(2, 2, 64).index_select(1, index // 2), True),
    "indexing": (lambda table, index: table[index - 4][None], True),
    "indexing for each sample": (lambda table, index: table[torch.stack([index, 3 - index])], True),
    "arithmetic afterwards": (lambda table, index: (1 - table.half()[index].tanh() * 2).float(), True),
    "where": (lambda table, index: torch.where(index[:, None] > 1, table[:2, None], table[3]), True),
    "where by column": (lambda table, index: torch.where(table[index] > 0, table[0], table[1]), False),
    "where with a number": (lambda table, index: torch.where(index[:, None] > 1, table[0], 0.5), False),
    "a sum of two": (lambda table, index: table[index] + table[3 - index], False),
    "a table longer than the tokens": (lambda table, index: table.repeat(9, 1)[index], False),
    "index_select of samples": (lambda table, index: table[:, None].index_select(0, index[:2]), False),
    "written meanwhile": (written_meanwhile, False),
}


def block(lookup, device="cpu"):
    layer = nn.Linear(64, 64, device=device)

    def forward(x, table, index):
        scale, shift, gate = (lookup(rows, index) for rows in table)
        return x + gate * layer(F.layer_norm(x, [64]) * (1 + scale) + shift)

    return forward


def inputs(tokens, device="cpu"):
    x, table = torch.randn(2, tokens, 64, device=device), torch.randn(3, 4, 64, device=device)
    return x, table, torch.randint(4, (tokens,), device=device)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", LOOKUPS)
def test_lookups_and_near_misses(case, dynamic):
    lookup, is_gathered = LOOKUPS[case]
    model = block(lookup)
    run, (x, table, index) = Rewriter(model, dynamic=dynamic), inputs(20)
    assert sqnr(run(x, table.clone(), index) - x, model(x, table, index) - x, -1) > 30
    assert run.fusions.get("gathered modulation", 0) == 3 * is_gathered


def test_joined_streams_and_rows_that_depend_on_data_are_not_gathered():
    layer, (x, (table, *_), index) = nn.Linear(64, 64), inputs(20)

    def modulated(x, index):
        return F.layer_norm(x, [64]) * (1 + table[index]) + table[3 - index]

    def model(x, index):
        picked = (index > 0).nonzero()[:, 0]
        joined = torch.cat([modulated(x[:, :8], index[:8]), modulated(x[:, 8:], index[8:])], 1)
        return layer(joined), layer(modulated(x[0, picked], index[picked]))

    run = Rewriter(model)
    assert min(map(sqnr, run(x, index), model(x, index))) > 30
    assert run.fusions == {"norm+modulate+quantize": 2}


def test_the_kernels_gather_for_any_number_of_tokens(kernels):
    model = block(lambda table, index: table[index], kernels)
    run = compiled(model, dynamic=True, scheme="int8")
    for tokens in (70, 9):
        x, *rest = inputs(tokens, kernels)
        assert sqnr(run(x, *rest) - x, model(x, *rest) - x, -1) > 30
    assert fusions()["gathered modulation"] == 3
    assert_ran_on_kernels()


@torch._inductor.config.patch({"cpp.threads": 1})  # among threads, a failed check of Inductor's aborts
def test_an_index_out_of_range_is_still_an_error():
    run, (x, table, index) = compiled(block(lambda table, index: table[index]), dynamic=True), inputs(20)
    run(x, table, index)
    assert fusions()["gathered modulation"] == 3
    index[3] = 4
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(x, table, index)
