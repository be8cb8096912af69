"""Dynamo's limit on recompiling holds for each set of adapters, and the report tells when it is reached."""

import copy
import gc
import uuid
import weakref

import pytest
import torch
from diffusers import ModelMixin
from diffusers.loaders import PeftAdapterMixin
from helpers import compiled, schemes, sqnr
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from peft.functional import delete_adapter, set_adapter
from torch import nn

import qinductor
from qinductor import _torch

limits = torch._dynamo.config.patch


@pytest.fixture
def runs(monkeypatch):
    """The backend without Inductor. Each run of a graph adds a weak reference to it."""
    noted = []

    def compile_fx(gm, *_, **__):
        def run(*args):
            noted.append(weakref.ref(gm))
            return gm(*args)

        return run

    monkeypatch.setattr(_torch, "compile_fx", compile_fx)
    return noted


def config(targets, rank):
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, init_lora_weights=False)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layer = nn.Linear(32, width)

    def forward(self, x, label=""):
        return self.layer(x) + len(label)

    def swap(self, name, rank=2):
        for old in list(getattr(self, "peft_config", ())):
            delete_adapter(self, old, "lora_")
            del self.peft_config[old]
        set_adapter(inject_adapter_in_model(config(["layer"], rank), self, name).eval(), name)


def is_quantized(run, block, *more):
    """And right, in either case."""
    x = torch.randn(4, 32)
    decibels = sqnr(run(x, *more), block.forward(x, *more))
    assert decibels > 35
    return decibels < 100


class Model(ModelMixin, PeftAdapterMixin):
    _repeated_blocks = ("Block",)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_a_dozen_loras_through_diffusers_all_run_quantized(runs):
    model, x = Model(), torch.randn(4, 32)
    reference, before = copy.deepcopy(model), model(x)
    model.compile_repeated_blocks(backend="qinductor", options={"min_features": 0, "strict": True})
    for swap in range(12):
        source = Model()
        source.add_adapter(config(["layer"], 1 + swap % 5))
        for each in (model, reference):
            each.unload_lora()
            each.load_lora_adapter(get_peft_model_state_dict(source), None, adapter_name=f"default_{swap}")
        expected = reference(x)
        assert sqnr(expected, before) < 20 < 35 < sqnr(model(x), expected) < 100
        assert (len(runs), schemes().count("int8")) == (2 * (swap + 1), swap + 1)
        before = expected
    assert torch._dynamo.config.recompile_limit == 8


@limits(recompile_limit=1)
@pytest.mark.parametrize("way", ["module", "closure, after a graph break", "argument"])
def test_each_name_rank_and_switch_has_a_limit_of_its_own(runs, way):
    block = Block()
    function = compiled(lambda given, x: given(x))

    def broken(x):
        torch._dynamo.graph_break()
        return block(x)

    run = {
        "module": compiled(block),
        "closure, after a graph break": compiled(broken, fullgraph=False),
        "argument": lambda x: function(block, x),
    }[way]
    for change in (
        lambda: None,
        lambda: block.swap("a"),
        lambda: block.swap("a", rank=3),
        lambda: inject_adapter_in_model(config(["layer"], 2), block, "b").eval(),
        lambda: set_adapter(block, ["a", "b"]),
        lambda: block.layer.enable_adapters(False),
        lambda: (block.layer.enable_adapters(True), block.layer.merge()),
    ):
        change()
        assert is_quantized(run, block)


@limits(recompile_limit=1, accumulated_recompile_limit=6)
def test_swaps_outlast_the_accumulated_limit_and_only_the_latest_graphs_are_kept(runs):
    block = Block()
    run = compiled(block, fullgraph=False)
    for swap in range(14):
        block.swap(f"style_{swap}")
        assert is_quantized(run, block)
        if swap == 12:
            factor = weakref.ref(block.layer.lora_A["style_12"].weight)
    for _ in range(2):  # a graph is let go when its code is
        gc.collect()
    assert [graph() is not None for graph in runs] == [False] * 9 + [True] * 5
    assert factor() is None
    for name, graphs in (("style_10", 14), ("style_0", 15)):
        block.swap(name)
        assert is_quantized(run, block)
        assert qinductor.report().graphs == graphs


@limits(recompile_limit=1)
def test_the_graphs_of_models_in_use_are_never_dropped(runs):
    blocks = [Block(8 * count) for count in range(1, 8)]
    for block in blocks * 2:
        assert is_quantized(compiled(block), block)
    assert qinductor.report().graphs == len(blocks)


@limits(recompile_limit=1)
def test_layers_that_are_compiled_one_by_one_have_a_limit_for_each_shape(runs):
    class Stack(nn.Sequential):
        def forward(self, x):
            results = []
            for block in self:
                torch._dynamo.graph_break()
                results.append(block(x))
            return results

    model, x = Stack(Block(8), Block(16), Block(24)), torch.randn(4, 32)
    for actual, expected in zip(compiled(model, fullgraph=False)(x), model(x), strict=True):
        assert 35 < sqnr(actual, expected) < 100
    assert schemes() == ["int8"] * 3


@pytest.mark.parametrize("limit", ["recompile_limit", "accumulated_recompile_limit"])
def test_another_cause_still_reaches_the_limit_and_the_report_says_so(runs, limit):
    block = Block()
    run = compiled(block, fullgraph=False)
    with limits(**{limit: 2}):
        assert is_quantized(run, block)
        block.swap("style")
        assert all(is_quantized(run, block, label) for label in ("a", "bb"))
        with pytest.warns(
            qinductor.QinductorWarning, match=rf"forward` has reached .*config\.{limit}` \(2\)"
        ):
            assert not is_quantized(run, block, "ccc")
    assert is_quantized(run, block, "a")
    (warning,) = qinductor.report().warnings
    assert "uncompiled and in float" in warning


@limits(recompile_limit=1)
def test_under_strict_each_call_past_the_limit_raises_until_the_adapters_change(runs):
    block = Block()
    run = compiled(block, fullgraph=False, strict=True)
    assert is_quantized(run, block)
    for _ in range(2):
        with pytest.raises(qinductor.QinductorError, match="recompile_limit"):
            is_quantized(run, block, "label")
    block.swap("style")
    assert is_quantized(run, block, "label")


@limits(recompile_limit=2)
def test_another_backend_keeps_its_limit_and_its_graphs(runs):
    block, theirs = Block(), []

    def other(gm, _):
        return lambda *args: (theirs.append(gm), gm(*args))[1]

    for swap in range(3):
        block.swap(f"ours_{swap}")
        assert is_quantized(compiled(block), block)
    for name in ("a", "b", "c", "a"):
        block.swap(name)
        assert not is_quantized(torch.compile(block, backend=other), block)
    assert (len(theirs), len(set(theirs)), qinductor.report().warnings) == (3, 2, [])


def test_a_new_name_costs_inductor_nothing(kernels):
    block, x = Block().to(kernels), torch.randn(80, 32, device=kernels)
    run, counters = compiled(block), torch._dynamo.utils.counters
    for name in ("default_0", f"style_{uuid.uuid4().hex}"):  # no earlier run has left that one in a cache
        block.swap(name)
        counters.clear()
        assert sqnr(run(x), block(x)) > 35
    assert qinductor.report().graphs == 2
    assert [counters["inductor"][f"fxgraph_cache_{result}"] for result in ("hit", "miss")] == [1, 0]
