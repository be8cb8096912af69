"""The ComfyUI nodes, run by the stand-in for ComfyUI in ``support/comfy_stand_in``."""

import gc
import importlib.util
import json
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import vectors
from helpers import fusions, schemes, sqnr
from models import InPlace, SingleBlock, randomize
from torch import nn

import qinductor
from qinductor import _torch, hardware, lowerings
from qinductor.autotune import tuning
from qinductor.lowerings.choices import Chosen
from qinductor.lowerings.gemm import SPARE_BYTES
from qinductor.templates.tiles import Pins, parse_tile
from qinductor.weights import store

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests" / "support" / "comfy_stand_in"))

from comfy import model_management, ops  # noqa: E402
from comfy import sample as sampler  # noqa: E402
from comfy.model_patcher import Model, ModelPatcher  # noqa: E402


def load_as_custom_node():
    spec = importlib.util.spec_from_file_location("custom_node", ROOT / "__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


PACK = load_as_custom_node()
TEXT = 8


@pytest.fixture(autouse=True)
def _as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield


@pytest.fixture(autouse=True)
def lowered(monkeypatch):
    """Each rewritten graph, and its pinned tiles. It runs eagerly, since Inductor takes most of the time."""
    lowered = []

    def compile_graph(gm, inputs, config, pins, *_):
        lowered.append((gm.graph, pins))
        return gm, Chosen()

    monkeypatch.setattr(lowerings, "compile_graph", compile_graph)
    monkeypatch.setattr(_torch, "compile_fx", lambda gm, *_, **__: gm)
    return lowered


class Flux(nn.Module):
    """It returns what its blocks add to the image's tokens, since their input would hide errors."""

    width = 64

    def __init__(self):
        super().__init__()
        self.single_blocks = nn.ModuleList(randomize(SingleBlock(InPlace, 2, 32)) for _ in range(2))

    def forward(self, x, sigma, text, transformer_options):
        tokens, vec = torch.cat([text, x], 1), 4 * sigma * text[:, 0]
        matrices = torch.eye(2).repeat(1, 1, tokens.shape[1], 16, 1, 1)
        for block in self.single_blocks:
            (tokens,) = block(tokens, vec, matrices)
        return tokens[:, TEXT:] - x


class Block(nn.Module):
    """Like a UNet's, it looks its own place up among the patches."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, transformer_options):
        patch = transformer_options.get("patches_replace", {}).get(str(transformer_options["block"]))
        return patch(self.layer(x)) if patch else self.layer(x)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.blocks, self.width = nn.ModuleList(map(Block, layers)), layers[0].in_features

    def forward(self, x, sigma, text, transformer_options):
        for index, block in enumerate(self.blocks):
            x = block(x, transformer_options=transformer_options | {"block": f"input {index}"})
        # A layer from `tests/data` need not be square.
        return nn.functional.pad(x, (0, self.width - x.shape[-1]))


def loaded(diffusion_model):
    for module in diffusion_model.requires_grad_(False).modules():
        if type(module) is nn.Linear:
            module.__class__ = ops.Linear
    return ModelPatcher(Model(diffusion_model), torch.device("cpu"))


def stack(depth=1):
    return loaded(Stack(*(nn.Linear(64, 64) for _ in range(depth))))


def from_file(name, case):
    """A layer as ComfyUI wrote it, with the values that ComfyUI reads from it."""
    tensors, reference = vectors.case(name, case)
    params, values = json.loads(bytes(tensors.pop("comfy_quant").tolist())), reference["dequant_f32"]
    layer = ops.Linear(*reversed(values.shape))
    layer.quant_format, layer.bias.data = params.pop("format"), tensors.pop("bias", layer.bias.data)
    layer._full_precision_mm_config = params.pop("full_precision_matrix_mult", False)
    for scale in tensors.keys() & {"input_scale", "pre_quant_scale"}:
        setattr(layer, scale, tensors.pop(scale))
    patcher = loaded(Stack(layer))
    layer._parameters["weight"] = ops.QuantizedTensor(tensors, params, values)
    return patcher, layer


def run_node(name, **given):
    node = PACK.NODE_CLASS_MAPPINGS[f"QInductor{name}"]
    defaults = {key: spec[1]["default"] for key, spec in node.INPUT_TYPES()["required"].items() if spec[1:]}
    return getattr(node(), node.FUNCTION)(**defaults | given)


def compile_node(model, **given):
    return run_node("Compile", model=model, min_features=0, **given)[0]


def sample(patcher, steps=1, tokens=20, **how):
    generator, width = torch.Generator().manual_seed(0), patcher.model.diffusion_model.width
    noise, text = (torch.randn(1, count, width, generator=generator) for count in (tokens, TEXT))
    return sampler.sample(patcher, noise, text, torch.linspace(1, 0, steps + 1), **how) - noise


def with_lora(patcher, strength=1.0):
    clone, generator = patcher.clone(), torch.Generator().manual_seed(1)
    for layer in clone.model.modules():
        if isinstance(layer, ops.Linear):
            clone.patches[layer] = strength * torch.randn(layer.weight.shape, generator=generator) / 16
    return clone


def test_the_example_workflow_fits_the_nodes():
    assert PACK.NODE_CLASS_MAPPINGS.keys() == PACK.NODE_DISPLAY_NAME_MAPPINGS.keys()
    workflow = json.loads((ROOT / "example_workflows" / "flux.json").read_text(encoding="utf-8"))
    ours = [node for node in workflow["nodes"] if node["type"].startswith("QInductor")]
    assert len(ours) == 3
    for node in ours:
        kind = PACK.NODE_CLASS_MAPPINGS[node["type"]]
        assert tuple(output["type"] for output in node["outputs"]) == kind.RETURN_TYPES
        widgets = [spec[1]["default"] for spec in kind.INPUT_TYPES()["required"].values() if spec[1:]]
        assert list(map(type, node["widgets_values"])) == list(map(type, widgets))


def test_a_float_model_is_quantized_and_fused_by_block_and_follows_its_loras():
    plain = loaded(Flux())
    expected, model = sample(plain), compile_node(plain)
    assert "no model has run" in run_node("Status")["result"][0]
    first = sample(model)
    assert 30 < sqnr(first, expected) < 100
    assert {"norm+modulate+quantize", "norm+rope", "gemm+gate+residual"} <= fusions().keys()
    for strength in (1.0, 0.5):
        patched = sample(with_lora(plain, strength))
        assert sqnr(patched, expected) < 10
        assert sqnr(sample(with_lora(model, strength)), patched) > 30
        assert sqnr(sample(compile_node(with_lora(plain, strength))), patched) > 30
    assert torch.equal(sample(model), first)
    assert torch.equal(sample(plain), expected)
    assert "2 of 3 linear layers quantized, in 1 graph" in run_node("Status")["ui"]["text"][0]


def test_the_later_of_two_compile_nodes_wins_under_inductor(monkeypatch):
    monkeypatch.undo()
    plain = stack()
    assert 24 < sqnr(sample(compile_node(compile_node(plain), scheme="fp8")), sample(plain)) < 35
    assert schemes() == ["fp8"]


def test_the_nodes_write_to_comfyuis_log_and_the_passes_do_not(caplog):
    caplog.set_level("INFO")  # of the root logger, as ComfyUI sets it
    sample(compile_node(stack()))
    summary, report = run_node("KernelConfig", model=stack())[1], run_node("Status")["result"][0]
    ours = [record.getMessage() for record in caplog.records if "qinductor" in record.name]
    assert ours == [f"qinductor: {summary}", report]


def test_a_bad_setting_fails_in_its_own_node():
    with pytest.raises(ValueError, match="scheme='int9'"):
        compile_node(stack(), scheme="int9")
    with pytest.raises(ValueError, match="BLOCK_M=48: must be a power of two"):
        run_node("KernelConfig", model=stack(), block_m=48)
    with pytest.raises(ValueError, match="cap_pct=45"):
        run_node("SpikeAttention", model=stack(), cap_pct=45)


@pytest.mark.parametrize(
    ("name", "case", "decibels"),
    [
        ("comfy_int8", "convrot64", 35),
        ("comfy_fp8", "e4m3_no_input_scale", 24),
        ("comfy_fp8", "e4m3_full_precision", 90),
        ("comfy_mxfp8", "aligned", 24),
        ("comfy_nvfp4", "aligned", 24),
        ("comfy_w4a4", "g64", 35),
        ("comfy_w4a8", "default", 35),
    ],
)
def test_a_quantized_file_runs_in_its_own_format_and_nothing_of_it_is_kept(name, case, decibels):
    plain, layer = from_file(name, case)
    model = compile_node(plain)
    assert sqnr(sample(model, steps=2), sample(plain, steps=2)) > decibels
    assert (schemes(), qinductor.report().quantizations) == ([layer.quant_format], 0)
    codes = weakref.ref(layer.weight.state_dict("")[""].untyped_storage())
    layer.weight = None
    gc.collect()
    assert codes() is None


def test_a_format_that_cannot_be_read_is_left_to_comfyui():
    class Foreign(nn.Parameter):
        pass

    plain = stack()
    layer = plain.model.diffusion_model.blocks[0].layer
    layer.weight = Foreign(layer.weight, requires_grad=False)
    with pytest.raises(qinductor.QinductorError, match="left to ComfyUI: its weight is a Foreign"):
        sample(compile_node(plain, strict=True))
    with pytest.warns(qinductor.QinductorWarning) as caught:
        actual = sample(compile_node(plain, scheme="none"))
    assert "left to ComfyUI" in str(caught[0].message)
    assert torch.equal(actual, sample(plain))


@pytest.mark.parametrize(("card", "bias"), [("sm_89", torch.float8_e4m3fn), ("sm_86", torch.float32)])
def test_weights_cast_to_fp8_stay_so_and_their_biases_too_if_the_card_has_it(pretend, lowered, card, bias):
    pretend(hardware.Target(card, triton=(3, 6)))
    plain = stack()
    plain.model.to(torch.float8_e4m3fn)
    assert sqnr(sample(compile_node(plain)), sample(plain)) > 24
    assert schemes() == ["float8_e4m3fn"]
    inputs = lowered[0][0].find_nodes(op="placeholder")
    assert [node.meta["example_value"].dtype for node in inputs if "bias" in node.name] == [bias]
    assert {parameter.dtype for parameter in plain.model.parameters()} == {torch.float8_e4m3fn}


@pytest.mark.parametrize("is_float", [True, False])
def test_a_model_that_is_loaded_in_part_applies_its_loras_on_each_step(monkeypatch, recwarn, is_float):
    monkeypatch.setattr(model_management, "total_memory", 100)
    plain = stack() if is_float else from_file("comfy_nvfp4", "aligned")[0]
    patched = sample(with_lora(plain), steps=2)
    assert sqnr(patched, sample(plain, steps=2)) < 20
    assert 30 < sqnr(sample(with_lora(compile_node(plain)), steps=2), patched) < 100
    assert ["on every step" in str(warning.message) for warning in recwarn].count(True) == is_float


def test_comfyui_is_told_of_the_copies(monkeypatch):
    def more_for(patcher):
        sample(patcher)
        layer = patcher.model.diffusion_model.blocks[0].layer
        scratch = SPARE_BYTES + 2 * layer.weight.nbytes if patcher is not plain else 0
        return sampler.memory_asked[-1] - patcher.model.memory_required(()) - scratch

    plain, copies = stack(2), 2 * 64 * 64
    for scheme, more in (("int8", copies), ("int8", 0), ("fp8", copies), ("none", 0)):
        assert more_for(compile_node(plain, scheme=scheme)) == more
        assert store.bytes_held(plain.model.parameters()) // copies == (scheme != "none")
    assert more_for(plain) == 0
    for name, case, more in (("comfy_nvfp4", "aligned", 32 * 32), ("comfy_int8", "convrot64", 0)):
        assert more_for(compile_node(from_file(name, case)[0])) == more
    monkeypatch.setattr(model_management, "total_memory", (plain.model_size() + copies) // 2)
    assert more_for(compile_node(stack(2))) == copies // 2


def test_comfyui_is_told_of_the_step_cache():
    model = compile_node(loaded(Flux()), scheme="none")
    for cache in (False, True):
        sample(run_node("SpikeAttention", model=model, cache=cache)[0], steps=4)
    # The stand-in's latent is taken to have 64 places, and each of two blocks keeps 64 floats for one.
    assert sampler.memory_asked[-1] - sampler.memory_asked[-2] == 64 * 2 * 64 * 4


def test_blocks_share_their_graph_and_still_find_their_own_patches():
    plain = stack(3)
    model = compile_node(plain)
    assert 35 < sqnr(sample(model), sample(plain)) < 100
    assert qinductor.report().graphs == 1
    patched = [plain.clone(), model.clone()]
    for clone in patched:
        clone.model_options["transformer_options"] = {"patches_replace": {"input 1": torch.neg}}
    assert sqnr(sample(patched[0]), sample(plain)) < 10 < 35 < sqnr(*map(sample, patched))


def test_a_hook_on_a_layer_takes_effect():
    plain = stack()
    model = compile_node(plain)
    before = sample(model)
    plain.model.diffusion_model.blocks[0].layer.register_forward_hook(lambda *call: -call[2])
    assert sqnr(sample(model), -before) > 35


@pytest.mark.parametrize(("midpoints", "indices"), [(False, [0, 1, 2]), (True, [0, 0, 1, 1, 2, 2])])
def test_the_schedule_is_told_each_step_and_where_the_text_is(midpoints, indices):
    model, schedule = run_node("SpikeAttention", model=loaded(Flux()))[0], qinductor.SpikeSchedule
    with (
        mock.patch.object(schedule, "step", autospec=True, side_effect=schedule.step) as step,
        pytest.warns(qinductor.QinductorWarning, match="has no effect"),  # without the compile node
    ):
        sample(model, steps=3, midpoints=midpoints)
    assert [call.args[1] for call in step.call_args_list] == indices
    assert step.call_args.kwargs == {"text_tokens": (TEXT, 0), "branch": (torch.device("cpu"), "positive")}


def test_the_spike_node_changes_each_run_of_its_own_clone_alone():
    plain = loaded(Flux())
    model = compile_node(plain, scheme="none")
    spiked, cached = (
        run_node("SpikeAttention", model=model, **settings)[0]
        for settings in ({"cap_pct": 0.01, "cache": False}, {"spike": False})
    )
    late = [sample(each, steps=4, tokens=400) for each in (spiked, cached, cached)]
    assert (fusions()["spike attention"], fusions()["cached attention"]) == (1, 1)
    dense = sample(model, steps=4, tokens=400)
    assert sqnr(dense, sample(plain, steps=4, tokens=400)) > 100
    assert [10 < sqnr(each, dense) < 80 for each in late] == [True] * 3
    assert torch.equal(late[1], late[2])


@pytest.mark.filterwarnings("ignore:.*no GEMM runs on a template")
def test_a_tile_travels_with_its_clone_and_reaches_no_other(lowered):
    plain = stack()
    unpinned = compile_node(plain)
    after = with_lora(run_node("KernelConfig", model=unpinned, block_m=64)[0])
    before = compile_node(run_node("KernelConfig", model=plain, num_stages=2)[0])
    for model in (after, unpinned, before):
        sample(model)
    tiles = [parse_tile((64, 128, 64, 8, 4, 4)), None, parse_tile((128, 128, 64, 8, 4, 2))]
    assert [pins for _, pins in lowered] == [Pins.read({}, tile) for tile in tiles]


def test_the_microbenchmark_needs_a_gpu():
    with pytest.raises(qinductor.QinductorError, match="tuned on a GPU"):
        run_node("KernelConfig", model=stack(), run_microbench=True, m=16, n=16, k=32, iterations=1)


def test_the_microbenchmark_lists_the_top_three_and_pins_the_winner(monkeypatch):
    tiles = [parse_tile((size, 64, 64, 8, 4, 3)) for size in (16, 32, 64, 128, 256)]
    timings = [tuning.Timing(tile, [1.0 + rank]) for rank, tile in enumerate(tiles[:4])]
    monkeypatch.setattr(
        tuning.Tuner, "rank", lambda *_: [*timings, tuning.Timing(tiles[4], fault="too large")]
    )
    model, summary = run_node("KernelConfig", model=stack(), run_microbench=True, scheme="int8")
    assert [line.split()[1] for line in summary.splitlines() if line.endswith("right")] == [
        f"{size}x64x64" for size in (16, 32, 64)
    ]
    assert f"{tiles[4]}: too large" in summary
    assert list(model.model_options["transformer_options"].values()) == [(16, 64, 64, 8, 4, 3)]
