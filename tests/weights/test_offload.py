"""Offloaded and streamed weights give the same results, and leave nothing behind.

Without a GPU the weights come from the disk or from accelerate's own store, which moves them just as well.
"""

import copy
import gc
from unittest import mock

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.hooks.group_offloading import ModuleGroup
from families import generate, tiny_pipeline
from helpers import DEVICE, Rewriter, compiled, sqnr
from models import tiny_llama
from safetensors.torch import save_file
from torch import nn

import qinductor
from qinductor.weights import store


def in_groups(offload_type="block_level", use_stream=False):
    def offload(pipeline, folder):
        where = {} if DEVICE.type == "cuda" else {"offload_to_disk_path": str(folder)}
        blocks = {"num_blocks_per_group": 1} if offload_type == "block_level" else {}
        for name in ("vae", "text_encoder", "text_encoder_2"):
            getattr(pipeline, name).to(DEVICE)
        pipeline.transformer.enable_group_offload(
            DEVICE, offload_type=offload_type, use_stream=use_stream, **blocks, **where
        )

    return offload


def sequentially(pipeline, folder):
    """diffusers would ask for ``cpu:0``, which accelerate cannot take."""
    offload = accelerate.cpu_offload
    with mock.patch.object(accelerate, "cpu_offload", lambda model, _, **how: offload(model, DEVICE, **how)):
        pipeline.enable_sequential_cpu_offload(device=DEVICE)


OFFLOADS = {
    "model": lambda pipeline, folder: pipeline.enable_model_cpu_offload(device=DEVICE),
    "sequential": sequentially,
    "blocks": in_groups(),
    "leaves": in_groups("leaf_level"),
    "blocks on a stream": in_groups(use_stream=True),
    "leaves on a stream": in_groups("leaf_level", use_stream=True),
}
ON_THE_CPU_TOO = ("model", "sequential", "blocks")


@pytest.fixture(autouse=True)
def _copies_take_as_long_as_a_large_models(monkeypatch):
    move = ModuleGroup._process_tensors_from_modules

    def slowly(group, *args, **kwargs):
        if group.stream is not None:
            torch.cuda._sleep(10_000_000)
        move(group, *args, **kwargs)

    monkeypatch.setattr(ModuleGroup, "_process_tensors_from_modules", slowly)


def live_bytes():
    gc.collect()
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and x.is_cpu)
    return sum({id(x.untyped_storage()): x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.mark.parametrize("stored", [False, True], ids=["one line", "quantize_"])
@pytest.mark.parametrize(
    "offload",
    [pytest.param(name, marks=[pytest.mark.gpu] * (name not in ON_THE_CPU_TOO)) for name in OFFLOADS],
)
@pytest.mark.slow
def test_an_offloaded_pipeline_repeats_its_result_and_does_not_grow(offload, stored, tmp_path):
    pipeline, rewriter = tiny_pipeline(), Rewriter(None, scheme="int8")
    expected, model = generate(copy.deepcopy(pipeline).to(DEVICE), steps=5), pipeline.transformer
    if stored:
        qinductor.quantize_(model, scheme="int8", min_features=0)
    OFFLOADS[offload](pipeline, tmp_path)
    options = {"backend": "qinductor", "options": {"min_features": 0, "scheme": "int8"}}
    model.compile_repeated_blocks(**(options if DEVICE.type == "cuda" else {"backend": rewriter.backend}))

    first, rounds = generate(pipeline, steps=5), []
    for _ in range(3):
        assert torch.equal(generate(pipeline, steps=5), first)
        rounds.append((live_bytes(), len(rewriter.graphs), qinductor.report().graphs))
    assert 38 < sqnr(first, expected) < 100
    assert rounds[0] == rounds[1] == rounds[2]
    # A copy goes with its weight's memory. Without a GPU, only offloading to the disk frees that.
    is_freed = DEVICE.type == "cuda" or offload == "blocks"
    assert bool(store._copies) == (not is_freed and not stored)
    block = model.single_transformer_blocks[-1]
    on_device = {x.device.type == DEVICE.type for x in (*block.parameters(), *block.buffers()) if x.numel()}
    assert on_device == {DEVICE.type == "cpu" and offload != "sequential"}


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
@pytest.mark.parametrize("how", ["device map", "cpu_offload", "disk_offload", "whole blocks"])
def test_accelerate_takes_quantized_weights_off_the_device(how, scheme, tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(3)))
    x = torch.randn(4, 64).to(DEVICE, torch.bfloat16)
    if how != "whole blocks":  # where accelerate would move a tied weight for its first layer only
        model[2].weight = model[0].weight
    qinductor.quantize_(model, scheme=scheme, min_features=0)
    expected = copy.deepcopy(model).to(DEVICE)(x)
    if how == "device map":
        here = DEVICE.type if DEVICE.type == "cpu" else 0
        accelerate.dispatch_model(model, {"0": here, "1": "disk", "2": "disk"}, offload_dir=tmp_path)
    elif how == "disk_offload":
        accelerate.disk_offload(model, tmp_path, DEVICE)
    else:
        accelerate.cpu_offload(model, DEVICE, preload_module_classes=["Sequential"] * (how == "whole blocks"))
    for _ in range(2):
        assert {part.is_meta for layer in model[1:] for part in layer.buffers()} == {True}
        assert torch.equal(model(x), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model.to(DEVICE)(x), expected)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
@pytest.mark.parametrize("by", ["transformers", "accelerate"])
def test_a_model_that_is_partly_on_disk_can_be_saved(by, tmp_path):
    model = qinductor.quantize_(tiny_llama(vocab_size=32), scheme="int8", min_features=0, skip=[])
    expected = copy.deepcopy(model.state_dict())
    places = {"model": "cpu", "lm_head": "disk"}
    accelerate.dispatch_model(model, places, "cpu", offload_dir=tmp_path / "offload")
    if by == "transformers":
        model.save_pretrained(tmp_path)
    else:
        state = accelerate.utils.modeling.get_state_dict_offloaded_model(model)
        save_file(state, tmp_path / "model.safetensors")
    loaded = qinductor.load_(tiny_llama(vocab_size=32), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


def test_a_write_to_a_group_on_disk_raises_and_leaves_the_model_working(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64, device=DEVICE)
    qinductor.quantize_(model, scheme="int8", min_features=0)
    expected = copy.deepcopy(model).to(DEVICE)(x)
    apply_group_offloading(model, DEVICE, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    for write in (torch.Tensor.neg_, lambda weight: setattr(weight, "data", torch.ones(64, 64))):
        with pytest.raises(qinductor.QinductorError, match="offloaded to disk"):
            write(model[0].weight)
        assert torch.equal(model(x), expected)


def test_accelerate_loads_a_float_checkpoint_into_quantized_layers(tmp_path):
    source, model = (nn.Sequential(nn.Linear(64, 64)) for _ in range(2))
    save_file(source.state_dict(), path := str(tmp_path / "model.safetensors"))
    qinductor.quantize_(model, scheme="int8", min_features=0)
    accelerate.load_checkpoint_in_model(model, path, device_map={"": "cpu"})
    assert sqnr(model[0].stored_weight.dequantize(), source[0].weight) > 35


@pytest.mark.short
def test_a_wait_for_a_stream_comes_before_the_weights_are_read():
    class Arrival(torch.Stream):
        def synchronize(self):
            for weight in on_their_way:
                layer.weight.data.copy_(weight)

    def hooked(x):
        stream.synchronize()
        return layer(x)

    layer, x = nn.Linear(32, 32, device=DEVICE), torch.randn(20, 32, device=DEVICE)
    run, stream, on_their_way = compiled(hooked, scheme="int8"), Arrival(device=DEVICE), []
    run(x)
    on_their_way.append(torch.randn(32, 32))
    assert sqnr(run(x), nn.functional.linear(x, on_their_way[0].to(DEVICE), layer.bias)) > 35


@pytest.mark.gpu
@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_changes_to_weights_that_are_offloaded_on_a_stream_take_effect(offload_type):
    pipeline = tiny_pipeline()
    reference, expected = copy.deepcopy(pipeline).to(DEVICE), generate(pipeline)
    qinductor.quantize_(pipeline.transformer, scheme="int8", min_features=0)
    in_groups(offload_type, use_stream=True)(pipeline, None)

    def merge(weight, change):
        weight.data += change.to(weight.device)

    def assign(weight, change):
        weight.data = weight.data + change.to(weight.device)

    for write in (merge, assign, merge):
        layers = [each.transformer.single_transformer_blocks[-1].proj_out for each in (pipeline, reference)]
        change = torch.randn(layers[0].weight.shape)
        for layer in layers:
            write(layer.weight, change)
        before, expected = expected, generate(reference)
        assert sqnr(generate(pipeline), expected) > 30 > 25 > sqnr(before, expected)
        assert {part.is_cpu for part in layers[0].buffers()} == {True}


@pytest.mark.parametrize("library", ["accelerate", "diffusers"])
def test_hooks_on_single_layers_draw_a_note_and_no_warning(library, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(DEVICE), torch.randn(20, 64).to(DEVICE)
    expected, run = model(x), compiled(model, fullgraph=False, scheme="int8")
    if library == "accelerate":
        accelerate.cpu_offload(model, DEVICE)
    else:
        apply_group_offloading(model, DEVICE, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    outputs = [run(x) for _ in range(40)]
    assert len([note for note in qinductor.report().notes if "one by one" in note]) == 1
    assert 35 < sqnr(outputs[-1], expected) < 100


@pytest.mark.parametrize("stored", [False, True], ids=["one line", "quantize_"])
def test_blocks_streamed_through_one_buffer_each_use_their_own_weights(kernels, stored):
    blocks, x = [nn.Linear(64, 64) for _ in range(3)], torch.randn(20, 64, device=kernels)
    expected = [block(x.cpu()).to(kernels) for block in blocks]
    if stored:
        blocks = [qinductor.quantize_(block, scheme="int8", min_features=0) for block in blocks]
    shared = torch.empty(2**15, dtype=torch.uint8, device=kernels)
    on_host = [[(x, x.data) for x in (*block.parameters(), *block.buffers())] for block in blocks]
    runs = [compiled(block, scheme="int8") for block in blocks]

    def stream(tensors):
        start = 0
        for tensor, values in tensors:
            place = shared[start : start + values.nbytes].view(values.dtype).view(values.shape)
            tensor.data = place.copy_(values)
            start += values.nbytes

    for _ in range(13):
        for run, tensors, output in zip(runs, on_host, expected, strict=True):
            stream(tensors)
            assert 35 < sqnr(run(x), output) < 100
    assert (len(store._copies), qinductor.report().graphs) == (not stored, 1)
