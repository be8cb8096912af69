"""diffusers' models as they are: a block of each family, and a whole pipeline."""

import copy
import re
from pathlib import Path

import pytest
import torch
from families import BLOCKS, MORE_BLOCKS, block_of, generate, on, tiny_pipeline
from helpers import DEVICE, Rewriter, assert_ran_on_kernels, compiled, schemes, sqnr
from torch.utils._pytree import tree_leaves

import qinductor
from qinductor.lowerings import select


def documented(family):
    """A family's row in the docs: its layers that are quantized, all its layers, and its fusions."""
    page = Path(__file__).parents[2] / "docs" / "fusions.md"
    row = next(line for line in page.read_text(encoding="utf-8").splitlines() if f"| {family} |" in line)
    quantized, layers = map(int, re.search(r"(\d+) of (\d+)", row).groups())
    return quantized, layers, {name: int(count) for count, name in re.findall(r"(\d+) `([a-z+ ]+)`", row)}


def assert_updates_agree(run, block, args, kwargs, decibels):
    """What a block adds to its inputs is the part of its outputs that a quantized layer can spoil."""
    inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    for actual, expected in zip(*(tree_leaves(call(*args, **kwargs)) for call in (run, block)), strict=True):
        residual = max((x for x in inputs if x.shape == expected.shape), key=lambda x: sqnr(x, expected))
        assert sqnr(actual - residual, expected - residual, -1) > decibels


@pytest.mark.parametrize("family", [*BLOCKS, *MORE_BLOCKS])
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_family_is_quantized_and_fused_as_the_docs_say(family, dynamic):
    block, args, kwargs = block_of(family, torch.float32)
    run = Rewriter(block, dynamic=dynamic, scheme="int8")
    assert_updates_agree(run, block, args, kwargs, 30)
    fusions = {name: count for name, count in run.fusions.items() if not re.search("shared|attention", name)}
    assert ([*run.layers.values()].count("int8"), len(run.layers), fusions) == documented(family)


@pytest.mark.parametrize("family", ["Qwen-Image", "Wan", *MORE_BLOCKS])
@pytest.mark.slow
def test_each_familys_fusions_run_on_the_kernels(kernels, family):
    block, args, kwargs = on(kernels, *block_of(family, torch.float32))
    assert_updates_agree(compiled(block, scheme="int8"), block, args, kwargs, 28)
    assert any("rope" in name for name in qinductor.report().fusions)
    assert_ran_on_kernels()


@pytest.mark.slow
def test_a_pipeline_draws_the_same_image_and_compiles_for_two_resolutions_only():
    pipeline = tiny_pipeline().to(DEVICE)
    reference = copy.deepcopy(pipeline)
    pipeline.transformer.compile_repeated_blocks(
        backend="qinductor", options={"min_features": 0, "scheme": "int8"}
    )
    work = []
    for side in (20, 24, 32, 20):
        images = [generate(each, side, output_type="pt") for each in (pipeline, reference)]
        assert 35 < sqnr(*images) < 100
        work.append((qinductor.report().graphs, qinductor.report().quantizations, len(select._winners)))
    assert work[1] == work[2] == work[3]
    assert schemes().count("int8") >= 2 * (12 + 5)
