"""The CUDA kernel for exact attention under a mask of keys, against the op's definition."""

import math
import random
import re

import pytest
import torch
from helpers import compiler_log, sqnr

from qinductor import hardware
from qinductor.cuda.sm90 import masked_attention
from qinductor.ops import attention, key_blocks

FORMS = [(torch.bfloat16, 128), (torch.float16, 128), (torch.bfloat16, 64)]


@pytest.fixture
def check(hopper):
    assert hardware.target_of(hopper).sm == 90

    def check(q, k, v, mask):
        """Every cluster gives the same bits, and writes nothing beside its result."""
        scale, blocks = q.shape[-1] ** -0.5, [x.contiguous() for x in key_blocks.MASK_BLOCKS(mask)]
        expected = attention.attend(q, k, v, scale, q.dtype, 0, None, None, None, *blocks)
        results = []
        for cluster in masked_attention.CLUSTERS:
            memory = q.new_full([3, *expected.transpose(1, 2).shape], math.nan)
            out = memory[1].transpose(1, 2)
            results.append(masked_attention.attend(q, k, v, *blocks, scale=scale, cluster=cluster, out=out))
            assert memory[::2].isnan().all()
        assert torch.equal(*results)
        empty = (expected == 0).all(-1)
        assert not results[0][empty].any()
        assert empty.all() or sqnr(results[0][~empty], expected[~empty], -1) > 40

    return check


@pytest.mark.parametrize(("dtype", "head"), FORMS[1:])
def test_it_compiles_without_spills_or_warnings(hopper, dtype, head):
    log = compiler_log(masked_attention.source(dtype, head, 2))
    assert " 0 bytes spill stores" in log
    assert not re.search("warning|Performance|ignored", log)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head"), FORMS)
def test_random_shapes_layouts_and_masks(check, dtype, head):
    choose = random.Random(0)

    def heads(batch, count, tokens):
        wide = torch.randn(batch, tokens, 3, count, head, device="cuda", dtype=dtype)[:, :, 1].transpose(1, 2)
        return choose.choice([wide, wide.contiguous(), wide[:1].expand_as(wide)])

    for _ in range(40):
        batch, shared, group = choose.randint(1, 3), choose.randint(1, 5), choose.randint(1, 4)
        queries, keys = choose.choice([1, 127, 128, 300, 2100]), choose.choice([1, 128, 129, 640, 1500])
        mask = torch.zeros(choose.choice([1, batch]), choose.choice([1, shared * group]), 1, keys)
        for row in mask.view(-1, keys):
            start, stop = sorted(choose.choice([0, keys, choose.randrange(keys)]) for _ in range(2))
            row[start:stop] = choose.choice([-math.inf, torch.finfo(dtype).min, torch.randn(stop - start)])
        k, v = (heads(batch, shared, keys) for _ in range(2))
        check(heads(batch, shared * group, queries), k, v, mask.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [30, 2**14])
@pytest.mark.parametrize(("dtype", "head"), FORMS)
def test_huge_scores_pick_one_key(check, dtype, head, size):
    """The products of these small integers are exact."""
    q, k = (torch.randint(-3, 4, (1, 2, 700, head), device="cuda").to(dtype) * size for _ in range(2))
    mask = torch.arange(700, device="cuda").view(1, 1, 1, -1) > 50
    k[..., 0], q[..., 0] = torch.arange(700, device="cuda") / 1024 * size, size
    check(q, k, torch.randn_like(k), mask)
