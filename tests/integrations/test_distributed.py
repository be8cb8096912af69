"""Tensor and context parallelism on two gloo ranks. ``ranks.py`` holds what each case does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks


def on_two_ranks(folder, *cases):
    command = [sys.executable, Path(__file__).parents[1] / "support" / "ranks.py", folder, *cases]
    subprocess.run(command, check=True, timeout=600)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return [[rank[case] for rank in ranks] for case in cases]


@pytest.mark.short
def test_each_rank_quantizes_its_own_shards(tmp_path):
    cases = ("tensor_parallel", "uneven_and_by_sequence", "stored_tensor_parallel")
    even, uneven, stored = on_two_ranks(tmp_path, *cases)
    for rank in even:
        assert rank["quantized"] == {name: [64, 64] for name in ("gate", "up", "down")}
        assert rank["fusions"] == dict.fromkeys(
            ("shared quantize", "shared gemm", "norm+quantize", "silu+mul+quantize"), 1
        )
        assert 30 < min(rank["decibels"]) <= max(rank["decibels"]) < 60
        assert rank["work"] == [1, 3 + 2]  # one graph; each weight once, and the changed GEMM's two again
    assert [rank["quantized"]["down"] for rank in uneven] == [[65, 64], [64, 64]]
    assert all(len(rank["quantized"]) == 3 and rank["decibels"][0] > 30 for rank in uneven)
    assert ["keep the model in float" in message for message in stored[0]] == [True, True]


def test_diffusers_flux_matches_one_process(tmp_path):
    cases = ("diffusers_tensor_parallel", "context_parallel", "stored_context_parallel")
    tensor, context, stored = on_two_ranks(tmp_path, *cases)
    for ranks, heads, decibels in ((tensor, 1, 50), (context, 2, 50), (stored, 2, 35)):
        for rank in ranks:
            assert rank["quantized"]["attn.to_q"] == [64, 32 * heads]
            assert len(rank["quantized"]) >= 14
            assert {"norm+modulate+quantize", "norm+rope"} <= set(rank["fusions"])
            assert decibels < rank["decibels"][0] < 100
