"""Weights are quantized once, and every change to one reaches the next call."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, SQNR, assert_rows_close, compiled, schemes
from safetensors.torch import load_file, save_file
from torch import nn

import qinductor
from qinductor import _torch
from qinductor.weights import store, watch


class TwoLayers(nn.Module):
    """Two layers on one input, so one quantized copy holds both."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 32), nn.Linear(64, 48)

    def forward(self, x):
        return self.first(x), self.second(x)


@pytest.fixture(params=["as the device has it", "marked"])
def watched(request, monkeypatch):
    """The GPU's way of watching works on the CPU too, where it would otherwise go untested."""
    if request.param == "marked":
        monkeypatch.setattr(watch, "_is_checksummed", lambda tensor: False)
    return request.param


def quantizations():
    return qinductor.report().quantizations


def swap(layer, new):
    torch.utils.swap_tensors(layer.weight, nn.Parameter(new))


CHANGES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "mul_": lambda layer, new: layer.weight.mul_(0).add_(new),
    ".data +=": lambda layer, new: layer.weight.data.zero_().__iadd__(new),
    ".data[rows] =": lambda layer, new: layer.weight.data[1:].copy_(new[1:]),
    ".data =": lambda layer, new: setattr(layer.weight, "data", new),
    "load_state_dict": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False, assign=True),
    "new Parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "swap_tensors": swap,
    "foreach on .data": lambda layer, new: torch._foreach_copy_([layer.weight.data], [new]),
}


def assert_follows(run, model, x, change, name=""):
    before, original = run(x)[1].clone(), model.second.weight.detach().clone()
    change(model.second, torch.randn_like(original))
    assert not torch.equal(run(x)[1], before), name
    assert_rows_close(run(x)[1], model(x)[1], SQNR["int8"])
    change(model.second, original)
    assert torch.equal(run(x)[1], before)


@pytest.mark.short
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_of_changing_a_weight_reaches_the_next_call(kernels, mode, watched):
    with mode():
        model, x = TwoLayers().to(kernels), torch.randn(5, 64, device=kernels)
        run = compiled(model, scheme="int8")
        for name, change in CHANGES.items():
            # Dynamo's guards hold a weak reference to a parameter on some releases, which forbids a swap.
            if name != "swap_tensors" or not weakref.getweakrefs(model.second.weight):
                assert_follows(run, model, x, change, name)
    assert set(schemes()) == {"int8"}


@pytest.mark.parametrize("how", ["fused", "foreach"])
def test_an_optimizers_step_reaches_the_next_call(kernels, how):
    model, x = TwoLayers().to(kernels), torch.randn(5, 64, device=kernels)
    run, optimizer = (
        compiled(model, scheme="int8"),
        torch.optim.AdamW(model.parameters(), lr=1, **{how: True}),
    )
    run(x)
    model.second.weight.grad = torch.randn_like(model.second.weight)
    optimizer.step()
    assert_rows_close(run(x)[1], model(x)[1], SQNR["int8"])


@pytest.mark.short
def test_listening_to_multi_tensor_ops_changes_no_result_and_ends_with_the_listener():
    heard, x = [], torch.ones(3)
    listener = _torch.before_multi_tensor_writes(heard.extend)
    torch._foreach_add_([x], [torch.ones(3)], alpha=2)
    torch._foreach_mul_([x], [2.0])
    del listener
    torch._foreach_neg_([x])
    assert [tensor is x for tensor in heard] == [True, True]
    assert x.tolist() == [-6] * 3


def test_a_write_that_torch_cannot_see_is_announced_by_increment_version(kernels):
    model, x = TwoLayers().to(kernels), torch.randn(5, 64, device=kernels)
    run = compiled(model)
    run(x)
    torch.autograd.graph.increment_version(list(model.parameters()))
    run(x)
    assert quantizations() == 2 * 2


def test_a_copy_made_under_inference_mode_can_be_refreshed_outside_it(kernels):
    model, x = TwoLayers().to(kernels), torch.randn(5, 64, device=kernels)
    run = compiled(model, scheme="int8")
    with torch.inference_mode():
        run(x)
    assert_follows(run, model, x, CHANGES[".data +="])


def test_unchanged_weights_are_quantized_once_for_all_graphs(kernels, watched):
    model = TwoLayers().to(kernels)
    run = compiled(model)
    for rows in (4, 4, 9, 1, 4):
        x = torch.randn(rows, 64, device=kernels)
        model(x), run(x)
    assert qinductor.report().graphs == 3
    assert quantizations() == 2


@pytest.mark.parametrize("memory", ["mapped", "numpy", "shared"])
def test_writes_are_seen_in_memory_that_cannot_be_marked(memory, tmp_path):
    model, x = TwoLayers(), torch.randn(5, 64)
    change = CHANGES[".data +="]
    if memory == "mapped":
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    elif memory == "shared":
        model.share_memory()
    else:
        array = model.second.weight.detach().numpy()

        def change(layer, new):
            array[:] = new.numpy()

    assert_follows(compiled(model), model, x, change)
    assert quantizations() == 3 * 2


@pytest.mark.parametrize("alias", ["DLPack", "DLPack of data", "storage"])
def test_writes_are_seen_through_an_alias_that_was_taken_earlier(alias, watched):
    model, x = TwoLayers().to(DEVICE), torch.randn(5, 64, device=DEVICE)
    weight = model.second.weight.requires_grad_(False)
    if alias == "storage":
        view = weight.new_empty(0).set_(weight.untyped_storage()[:]).view(weight.shape)
    else:
        view = torch.from_dlpack(weight if alias == "DLPack" else weight.data)
    assert_follows(compiled(model, scheme="int8"), model, x, lambda layer, new: view.copy_(new))


@pytest.mark.parametrize("watched", ["marked"], indirect=True)
def test_writes_are_seen_if_torch_loses_the_mark(monkeypatch, watched):
    monkeypatch.setattr(watch, "_mark_works", lambda: False)
    model = TwoLayers()
    assert_follows(compiled(model), model, torch.randn(5, 64), CHANGES[".data +="])


def test_a_second_watcher_of_the_mark_does_not_hide_a_write(watched):
    weight = torch.zeros(4)
    before = watch.stamp(weight)
    weight.add_(1)
    _torch.mark_copy_on_write(weight)
    assert watch.stamp(weight) != before


@pytest.mark.gpu
def test_gpu_memory_that_torch_does_not_own_is_quantized_on_every_call():
    model, x = TwoLayers().cuda(), torch.randn(5, 64, device="cuda")
    model.second.weight.data = torch.from_dlpack(model.second.weight.detach().__dlpack__())
    assert_follows(compiled(model, scheme="int8"), model, x, CHANGES[".data +="])
    assert quantizations() == 4 * 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.second = nn.Embedding(48, 64), nn.Linear(64, 48, bias=False)
        self.second.weight = self.embedding.weight

    def forward(self, ids):
        return None, self.second(self.embedding(ids).sin())


def test_a_weight_that_a_graph_also_reads_in_float_is_never_marked(kernels, watched):
    model, ids = Tied().to(kernels), torch.arange(7, device=kernels)
    run = compiled(model, scheme="int8")
    for _ in range(3):
        run(ids)
        assert not _torch.is_copy_on_write(model.second.weight)
    assert quantizations() == (3 if watched == "marked" or kernels.type != "cpu" else 1)
    assert_follows(run, model, ids, CHANGES[".data +="])


def test_quantizing_on_every_call_is_noted_in_the_report():
    model, x = TwoLayers(), torch.randn(5, 64)
    run, notes = compiled(model, strict=True), []
    for _ in range(13):
        run(x)
        model.first.weight.neg_()
        notes.append(len(qinductor.report().notes))
    assert notes == [0] * 12 + [1]
    assert "again on every call" in qinductor.report().notes[0]


def test_fresh_models_that_are_each_called_once_draw_no_warning():
    run, x = compiled(lambda model, x: model(x)), torch.randn(5, 64)
    for _ in range(400):
        run(TwoLayers(), x)
    assert (qinductor.report().graphs, quantizations(), qinductor.report().notes) == (1, 400 * 2, [])


def test_weights_that_share_a_storage_are_refreshed_together(kernels):
    layers = [nn.Linear(64, 64, device=kernels) for _ in range(2)]
    flat = torch.randn(2, 64, 64, device=kernels)
    for layer, weight in zip(layers, flat, strict=True):
        layer.weight.data = weight
    runs, x = [compiled(layer, scheme="int8") for layer in layers], torch.randn(5, 64, device=kernels)
    for _ in range(2):
        for run, layer in zip(runs, layers, strict=True):
            assert_rows_close(run(x), layer(x), SQNR["int8"])
        flat.data.normal_()


def test_equal_blocks_share_one_graph_and_keep_their_own_weights(kernels):
    blocks = [TwoLayers().to(kernels) for _ in range(8)]
    x = torch.randn(5, 64, device=kernels)
    for block in blocks:
        expected = block(x)[0]
        block.compile(backend="qinductor", options={"min_features": 0, "scheme": "int8"})
        assert_rows_close(block(x)[0], expected, SQNR["int8"])
    assert qinductor.report().graphs == 1


def test_copies_do_not_outlive_their_weights(kernels):
    model, x = TwoLayers().to(kernels), torch.randn(5, 64, device=kernels)
    run = compiled(model)
    run(x)
    for _ in range(10):
        model.second.weight.data = torch.randn_like(model.second.weight)
        assert not store._copies
        run(x)
        assert len(store._copies) == 1
    del model, run
    gc.collect()
    assert not store._copies


@pytest.mark.gpu
def test_moving_the_model_away_frees_its_copies():
    model, x = TwoLayers().cuda(), torch.randn(5, 64, device="cuda")
    run = compiled(model)
    before = run(x)[1]
    for _ in range(3):
        model.cpu()
        assert not store._copies
        model.cuda()
        assert torch.equal(run(x)[1], before)
    assert qinductor.report().graphs == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 512), nn.Linear(512, 256)

    def forward(self, x):
        return self.down(F.gelu(self.up(F.layer_norm(x, (256,)))))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
@pytest.mark.parametrize("rows", [8, 300])
def test_cuda_graph_replays_see_a_changed_weight(scheme, rows):
    model = nn.Sequential(Block(), Block()).cuda().bfloat16()
    reference, x = copy.deepcopy(model), torch.randn(rows, 256, device="cuda").bfloat16()
    for block in model:
        block.compile(
            backend="qinductor", options={"min_features": 0, "scheme": scheme, "mode": "reduce-overhead"}
        )
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for change in (None, ".data +=", ".data =", "mul_"):
        if change:
            new = torch.randn_like(model[1].down.weight)
            CHANGES[change](model[1].down, new)
            reference[1].down.weight.copy_(new)
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            assert_rows_close(model(x), reference(x), SQNR[scheme] - 7)
    assert qinductor.report().graphs == 1
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0).roots
