"""Which blocks sparse attention keeps, and what becomes of the others."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_inputs import attend, heads, select
from helpers import sqnr

from qinductor.ops import attention, key_blocks

sdpa = F.scaled_dot_product_attention


def clustered(tokens):
    centres = torch.randn(1, 2, tokens // 128 + 1, 32).repeat_interleave(128, 2)[..., :tokens, :]
    return heads(tokens) + 1.5 * centres


def wanted_blocks(samples, k, queries, coverage, tau, cap_pct, text):
    """The rule as the docs give it, for one head."""
    blocks = [set(range(len(k))[start : start + 128]) for start in range(0, len(k), 128)]
    is_text = {*range(text[0]), *range(len(k) - text[1], len(k))}
    for row, own in enumerate(samples.double().split(4)):
        weights = (own @ k.double().T / 32**0.5).softmax(1).mean(0)
        shares, kept = [part.sum().item() for part in weights.split(128)], []
        for at in sorted(range(len(blocks)), key=lambda at: -shares[at])[
            : int(round(cap_pct * len(blocks), 6))
        ]:
            if (coverage == 1 or sum(shares[n] for n in kept) < coverage) and shares[at] >= tau * max(shares):
                kept.append(at)
        tokens = set(range(len(k) - queries, len(k))[128 * row :][:128])
        yield [
            at
            for at, block in enumerate(blocks)
            if at in kept or block & (tokens | is_text) or tokens & is_text
        ]


@pytest.mark.parametrize(
    ("queries", "keys", "settings"),
    [
        (2560, 2560, (1, 0, 0.45, (0, 0))),
        (1100, 1100, (1, 0.05, 0.45, (130, 0))),
        (1153, 1153, (0.9, 0, 1, (0, 77))),
        (1024, 1101, (0.7, 0, 0.5, (77, 0))),
        (700, 700, (1, 1, 0.01, (128, 60))),
        (90, 90, (0.5, 0, 0.45, (0, 0))),
    ],
)
def test_blocks_are_chosen_by_the_rule(queries, keys, settings):
    q, k = clustered(queries), clustered(keys)
    kept, samples = select(q, k, *settings)[0], attention.sample_queries(q)
    for head in range(2):
        for row, wanted in enumerate(wanted_blocks(samples[0, head], k[0, head], queries, *settings)):
            count, *numbers = kept[0, head, row].tolist()
            assert numbers[:count] == wanted


@pytest.mark.parametrize("tokens", [1, 130, 1000])
def test_a_block_is_sampled_from_its_own_queries(tokens):
    samples = attention.sample_queries(torch.arange(tokens).view(1, 1, -1, 1)).view(-1, 4)
    assert (samples // 128 == torch.arange(len(samples))[:, None]).all()


def test_every_block_is_kept_at_the_widest_settings_even_among_equals():
    for q in (heads(600), torch.zeros(1, 2, 600, 32), 1e5 * heads(600)):
        assert (select(q, q, cap_pct=1)[0] == torch.tensor([5, 0, 1, 2, 3, 4])).all()


def test_a_spread_head_stays_dense_beside_a_local_one():
    q = heads(1024)
    q[0, 1] += 20 * torch.eye(8, 32).repeat_interleave(128, 0)
    assert select(q, q, 0.99, cap_pct=1)[0][0, :, :, 0].tolist() == [[8] * 8, [1] * 8]


@pytest.mark.parametrize(("tokens", "masked"), [(1000, False), (2100, True)])
def test_a_skipped_block_counts_through_its_pooled_keys(tokens, masked):
    """Nothing is lost where the keys of a run are alike."""
    run, mask = key_blocks.pooled_run(tokens), None
    q, v = heads(tokens, count=4), heads(tokens)
    k = heads(tokens).repeat_interleave(run, 2)[:, :, :tokens]
    if masked:
        mask = torch.zeros(1, 1, 1, tokens)
        mask[..., 77:400], mask[..., 512:640] = -math.inf, 2
        k[:, :, 77:400] = v[:, :, 77:400] = 1e3
    expected = sdpa(q, k, v, mask, enable_gqa=True)
    assert sqnr(attend(q, k, v, mask=mask, cap_pct=0.01), expected) > 100
    assert sqnr(attend(q, heads(tokens), v, mask=mask, cap_pct=0.01), expected) < 30
