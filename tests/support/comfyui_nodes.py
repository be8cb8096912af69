"""The nodes, loaded and run by a real ComfyUI on a tiny FLUX. ``test_comfyui.py`` runs this file."""

import asyncio
import gc
import itertools
import json
import os
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from comfyui_host import (  # noqa: F401
    ROOT,
    as_comfyui_runs_nodes,
    compile_node,
    defaults_of,
    load,
    rewriter,
    run_node,
    sample,
    with_lora,
)
from helpers import fusions, schemes, sqnr

import qinductor
from qinductor import hardware
from qinductor.autotune import tuning
from qinductor.checkpoints.formats.comfy import FORMATS
from qinductor.integrations.comfyui import blocks
from qinductor.weights import store

# isort: split
import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.sample
import comfy.sd
import comfyui_paging
import execution
import nodes

from benchmarks import comfyui_models

# ruff: noqa: F811


def test_a_float_model_is_quantized_and_fused_by_block_and_follows_its_loras(load):
    plain = load()
    expected, model = sample(plain), compile_node(plain, scheme="int8")
    first = sample(model)
    assert 35 < sqnr(first, expected) < 100
    report = qinductor.report()
    assert (report.graphs, schemes().count("int8")) == (2, 8 + 2)
    assert fusions() == {
        "norm+modulate+quantize": 5,
        "norm+rope": 4,
        "gelu+quantize": 2,
        "gelu+concat+quantize": 1,
        "gemm+gate+residual": 5,
    }
    for strength in (1.0, 0.5):
        patched = sample(with_lora(plain, strength))
        assert sqnr(patched, expected) < 20
        assert sqnr(sample(with_lora(model, strength)), patched) > 30
        assert sqnr(sample(compile_node(with_lora(plain, strength), scheme="int8")), patched) > 30
    assert torch.equal(sample(model), first)
    assert torch.equal(sample(plain), expected)
    assert qinductor.report().graphs == 2
    assert "10 of 13 linear layers quantized" in run_node("QInductorStatus")["result"][0]


SHARED = {"shared gemm": 2, "shared quantize": 2}
GATED = {"norm+rope": 2, "gemm+gate+residual": 2, "norm+modulate+quantize": 2, "silu+mul+quantize": 1}
GROUPED = {"grouped attention": 1} if torch.cuda.is_available() else {}
# The graphs of each model, and the fusions of its main block.
MODELS = {
    "MiniMax H3": (2, GATED | {"gathered modulation": 6}),
    "LTX-2": (
        1,
        {"norm+rope": 8, "shared gemm": 6, "shared quantize": 6, "gemm+gate+residual": 6, "gelu+quantize": 2}
        | {"norm+modulate+quantize": 7, "norm+quantize": 2, "residual+norm+modulate+quantize": 1},
    ),
    "Z-Image": (
        2,
        {"norm+rope": 2, "shared gemm": 1, "shared quantize": 1, "silu+mul+quantize": 1}
        | {"norm+mul+quantize": 1, "norm+gate+residual+mul+quantize": 1, "norm+gate+residual": 1},
    ),
    "Krea 2": (3, GATED | SHARED | GROUPED | {"gate+quantize": 1}),
    "Wan": (
        1,
        {"norm+rope": 2, "gemm+gate+residual": 2, "gelu+quantize": 1, "norm+quantize": 1, **SHARED}
        | {"norm+modulate+quantize": 1, "residual+norm+modulate+quantize": 1},
    ),
    "Qwen-Image": (
        1,
        {"norm+rope": 2, "gemm+gate+residual": 4, "norm+modulate+quantize": 4, "gelu+quantize": 2, **SHARED},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_has_a_graph_for_each_kind_of_block_and_its_fusions(rewriter, name):
    plain = comfyui_models.Denoiser(name, torch.bfloat16).patcher()
    model = compile_node(plain, scheme="int8")
    for timestep in (0.9, 0.2):
        assert 30 < sqnr(comfyui_models.step(model, timestep), comfyui_models.step(plain, timestep)) < 100
    assert (len(rewriter.graphs), rewriter.fusions) == MODELS[name]
    assert not any(graph.context.ends_in_break or graph.context.notes for graph in rewriter.graphs)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_runs_under_inductor_with_8_bit_attention(name):
    plain = comfyui_models.Denoiser(name, torch.bfloat16).patcher()
    model = compile_node(plain, scheme="int8", attention="int8")
    assert 27 < sqnr(comfyui_models.step(model), comfyui_models.step(plain)) < 100
    assert fusions()["int8 attention"]


def test_the_attention_option_takes_effect_whichever_attention_comfyui_has(rewriter, monkeypatch):
    from comfy.ldm.modules.attention import attention_sub_quad

    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", attention_sub_quad)
    plain = comfyui_models.Denoiser("Wan", torch.float32).patcher()
    actual = comfyui_models.step(compile_node(plain, scheme="none", attention="int8"))
    assert 30 < sqnr(actual, comfyui_models.step(plain)) < 100
    assert (len(rewriter.graphs), rewriter.fusions["int8 attention"]) == (1, 2)


def decoded(model):
    """ComfyUI's own run of the same weights, in which the blocks do not round their inputs."""
    clone = model.clone()
    for name, _ in clone.model.named_parameters():
        if "_blocks" in name and name.endswith("weight"):
            clone.add_weight_wrapper(name, lambda weight: weight)
    return clone


@pytest.mark.parametrize("scheme", [name for name in FORMATS if name in comfy.quant_ops.QUANT_ALGOS])
def test_quantized_tensors_run_in_their_own_format_and_follow_their_loras(load, rewriter, scheme):
    plain = load(scheme)
    expected, model = sample(decoded(plain)), compile_node(plain)
    weight = plain.model.diffusion_model.single_blocks[0].linear1.weight
    assert type(weight).__name__ == "QuantizedTensor"
    assert 25 < sqnr(sample(model), expected) < 100
    assert set(rewriter.layers.values()) == {scheme}
    assert rewriter.fusions["norm+rope"] == 2
    patched = sample(with_lora(decoded(plain)))
    assert sqnr(patched, expected) < 15
    assert sqnr(sample(with_lora(model)), patched) > (20 if "e5m2" in scheme else 25)
    assert len(rewriter.graphs) == 2


def test_quantized_tensors_run_under_inductor_and_nothing_of_them_is_kept(load):
    plain = load("int8_tensorwise")
    model = compile_node(plain)
    assert 30 < sqnr(sample(model), sample(decoded(plain))) < 100
    assert (set(schemes()), qinductor.report().quantizations) == ({"int8_tensorwise"}, 0)
    layer = plain.model.diffusion_model.single_blocks[0].linear1
    codes = weakref.ref(layer.weight.state_dict()[""].untyped_storage())
    layer.weight = None
    gc.collect()
    assert codes() is None


def test_weights_that_were_merely_cast_to_fp8_are_multiplied_as_they_are(load, rewriter):
    plain = load(dtype=torch.float8_e4m3fn)
    assert 25 < sqnr(sample(compile_node(plain)), sample(plain)) < 100
    assert set(rewriter.layers.values()) == {"float8_e4m3fn"}


@pytest.mark.parametrize("scheme", ["float", "nvfp4"])
def test_a_model_that_is_loaded_in_part_applies_its_loras_on_each_step(
    load, rewriter, monkeypatch, recwarn, scheme
):
    plain = load(scheme)
    expected, model = sample(plain), with_lora(compile_node(plain))

    def load_a_third(models, **_):
        models[0].detach()
        models[0].patch_model(models[0].load_device, models[0].model_size() // 3)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_a_third)
    actual = sample(model)
    assert model.lowvram_patch_counter() > 4
    uncompiled = model.clone()
    uncompiled.wrappers.clear()
    assert sqnr(actual, expected) < 18 < 22 < sqnr(actual, sample(uncompiled))
    assert any("lora_up" in name for name in rewriter.layers) == (scheme != "float")
    assert any("on every step" in str(warning.message) for warning in recwarn) == (scheme == "float")


@pytest.mark.parametrize("scheme", ["float", "int8_tensorwise"])
def test_under_dynamic_vram_nothing_is_reloaded_and_no_weight_is_decoded_twice(
    load, rewriter, monkeypatch, scheme
):
    plain = load(scheme)
    before, expected = sample(plain), sample(with_lora(decoded(plain) if scheme != "float" else plain))
    comfy.model_management.unload_all_models()
    model = with_lora(compile_node(plain, scheme="int8"))
    assert model.model is plain.model
    pages = comfyui_paging.page(monkeypatch, model, blocks.blocks_of(model.model.diffusion_model))
    first, patched = sample(model), pages.patched
    assert sqnr(first, before) < 20 < 27 < sqnr(first, expected)
    assert 0 < len(pages.placed) < pages.count
    graphs = len(rewriter.graphs)
    assert sqnr(sample(model), first) > 100
    assert (pages.patched == patched) == (scheme != "float")
    assert (len(rewriter.graphs), pages.pinned) == (graphs, set())
    assert not any(graph.context.ends_in_break for graph in rewriter.graphs)


@pytest.mark.parametrize("case", ["hooked", "from an FP8 file"])
def test_under_dynamic_vram_a_lora_counts_once_on_every_step(load, rewriter, monkeypatch, case):
    plain = load()
    own = blocks.blocks_of(plain.model.diffusion_model)
    layers = [layer for block in own for layer in block.modules() if hasattr(layer, "in_features")]
    for layer in layers:
        layer.weight.data = layer.weight.to(torch.float8_e4m3fn).float()
    expected = sample(with_lora(plain))
    comfy.model_management.unload_all_models()
    model = with_lora(compile_node(plain, scheme="none"))
    comfyui_paging.page(monkeypatch, model, own)
    comfyui_paging.page_own_layers(monkeypatch)
    for layer in layers:
        if case == "hooked":
            layer.register_forward_hook(lambda *_: None)
        else:
            layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
            layer.weight._model_dtype = torch.float32
    assert min(sqnr(sample(model), expected) for _ in range(2)) > 60


def test_comfyui_is_told_of_the_copies(load, rewriter, monkeypatch):
    plain, asked, load_models = load(), [], comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management,
        "load_models_gpu",
        lambda models, **needs: asked.append(needs["memory_required"]) or load_models(models, **needs),
    )
    named = plain.model.diffusion_model.named_parameters()
    weights = [x for name, x in named if "_blocks" in name and "mod" not in name and x.dim() == 2]
    copies = sum(x.numel() for x in weights)
    sample(compile_node(plain, scheme="none"))
    for model, options, more in (
        (plain, {"scheme": "int8"}, copies),
        (plain, {"scheme": "int8"}, 0),
        (plain, {"scheme": "fp8"}, copies),
        (load(), {"scheme": "fp8"}, copies),
        (load(), {"skip": "*"}, 0),
    ):
        sample(compile_node(model, **options))
        assert asked[-1] - asked[0] == pytest.approx(more)
        assert store.bytes_held(weights) < 1.02 * copies


def test_a_bypass_lora_takes_effect_and_leaves_nothing_behind(load, rewriter):
    plain = load("int8_tensorwise")
    model = compile_node(plain)
    before = sample(model)
    bypassed = [with_lora(each, apply=comfy.sd.load_bypass_lora_for_models) for each in (plain, model)]
    assert sqnr(sample(bypassed[0]), before) < 20 < 30 < sqnr(*map(sample, bypassed))
    torch.compiler.reset()
    assert torch.equal(sample(model), before)
    assert set(rewriter.layers.values()) == {"int8_tensorwise"}


def test_no_fp8_value_enters_a_graph_in_float_on_a_card_without_fp8(load, rewriter, pretend):
    pretend(hardware.Target("sm_86", triton=(3, 6)))
    plain = load(dtype=torch.float8_e4m3fn)
    assert sqnr(sample(compile_node(plain)), sample(plain)) > 40
    inputs = [node for graph in rewriter.graphs for node in graph.gm.graph.find_nodes(op="placeholder")]
    in_fp8 = [
        node for node in inputs if getattr(node.meta["example_value"], "dtype", 0) == torch.float8_e4m3fn
    ]
    assert {"codes" in node.name for node in in_fp8} == {True}


def test_a_unets_blocks_share_their_graph_and_still_find_their_own_patches(rewriter):
    sizes = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "context_dim": 256, "image_size": 32}
    sizes |= {"channel_mult": [1], "num_res_blocks": [1], "transformer_depth": [2]}
    sizes |= {"transformer_depth_middle": 1, "transformer_depth_output": [1, 1], "dtype": torch.float32}
    config = comfy.supported_models.SD15(sizes | {"use_spatial_transformer": True, "legacy": False})
    unet = config.get_model({})
    for parameter in unet.parameters():
        parameter.normal_(std=0.1)
    plain = comfy.model_patcher.ModelPatcher(
        unet, comfy.model_management.get_torch_device(), torch.device("cpu")
    )
    model = compile_node(plain)
    assert 35 < sqnr(sample(model, channels=4), sample(plain, channels=4)) < 200
    assert len(blocks.blocks_of(unet.diffusion_model)) == 5
    assert len(rewriter.graphs) <= 2  # the first of a stack has other strides
    patched = [plain.clone(), model.clone()]
    for clone in patched:
        clone.set_model_attn1_replace(lambda q, k, v, options: 100 * q, "middle", 0)
    expected, actual = (sample(clone, channels=4) for clone in patched)
    assert sqnr(actual, expected) > sqnr(sample(plain, channels=4), expected) + 10


def test_attention_patches_are_not_ignored(load, rewriter):
    plain = load()
    model = compile_node(plain)
    before, patched = sample(model), [plain.clone(), model.clone()]
    for clone in patched:
        clone.set_model_attn1_output_patch(lambda attention, options: -20 * attention)
    assert sqnr(sample(patched[0]), before) < 25 < 35 < sqnr(*map(sample, patched))


def test_the_spike_node_follows_each_run_of_its_own_clone(load):
    plain = load(dtype=torch.bfloat16)
    model = compile_node(plain, scheme="none", attention="fp8")
    spiked, cached = (
        run_node("QInductorSpikeAttention", model=model, **settings)[0]
        for settings in ({"cap_pct": 0.01, "cache": False}, {"spike": False})
    )
    late = [sample(each, steps=4, side=36) for each in (spiked, cached, cached)]
    assert qinductor.report().graphs == 2
    assert [fusions()[f"{kind} attention"] for kind in ("fp8", "spike", "cached")] == [2, 2, 2]
    dense = sample(model, steps=4, side=36)
    assert sqnr(dense, sample(plain, steps=4, side=36)) > 30
    assert all(20 < sqnr(each, dense) < 100 for each in late)
    assert torch.equal(late[1], late[2])
    assert qinductor.report().graphs == 4  # the clone without a schedule has graphs without variants
    with pytest.raises(ValueError, match="cap_pct=45"):
        run_node("QInductorSpikeAttention", model=model, cap_pct=45)


def test_a_tile_travels_with_its_clone_and_reaches_no_other(load, monkeypatch):
    plain, seen = load(), []
    monkeypatch.setattr(blocks, "backend", lambda gm, inputs, options: seen.append(options.get("tile")) or gm)

    def tiles_of(model):
        torch.compiler.reset()
        seen.clear()
        sample(model, steps=1)
        return set(seen)

    unpinned = compile_node(plain)
    after = run_node("QInductorKernelConfig", model=unpinned, block_m=64)[0]
    before = compile_node(run_node("QInductorKernelConfig", model=plain, num_stages=2)[0])
    assert tiles_of(with_lora(after)) == {(64, 128, 64, 8, 4, 4)}
    seen.clear()
    sample(unpinned, steps=1)  # without a reset, so that it could find the pinned graphs
    assert set(seen) == {None}
    assert tiles_of(before) == {(128, 128, 64, 8, 4, 2)}
    assert not [name for name in os.environ if name.startswith(("QINDUCTOR_", "INT8_TRITON_"))]
    with pytest.raises(ValueError, match="BLOCK_M=48: must be a power of two"):
        run_node("QInductorKernelConfig", model=plain, block_m=48)


def test_the_microbenchmark_logs_the_top_three_and_pins_the_winner(load, kernels, caplog, monkeypatch):
    if kernels.type == "cpu":  # Triton's interpreter is timed
        monkeypatch.setattr(tuning, "require_gpu", lambda device: None)
        monkeypatch.setattr(tuning, "_captured", lambda call, device: call)
    sizes = {"m": 130, "n": 256, "k": 128, "warmup": 0, "iterations": 1}
    with caplog.at_level("INFO"):
        model, _ = run_node(
            "QInductorKernelConfig", model=load(), run_microbench=True, scheme="int8", **sizes
        )
    ranked = [line.split()[1] for line in caplog.text.splitlines() if line.endswith("right")]
    tile = model.model_options["transformer_options"][blocks.TILE_KEY]
    assert (len(ranked), ranked[0]) == (3, "{}x{}x{}".format(*tile))
    assert f"INT8_TRITON_BLOCK_K={tile[2]}\n" in caplog.text


def test_comfyuis_executor_runs_the_three_nodes(load, rewriter, monkeypatch):
    class Load:
        INPUT_TYPES, RETURN_TYPES, FUNCTION = staticmethod(lambda: {"required": {}}), ("MODEL",), "run"
        run = staticmethod(lambda: (load("nvfp4"),))

    class Sample(Load):
        INPUT_TYPES, RETURN_TYPES = staticmethod(lambda: {"required": {"model": ("MODEL",)}}), ("LATENT",)
        run = staticmethod(lambda model: ({"samples": sample(model)},))

    for node in (Load, Sample):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, node.__name__, node)
    chain = ["Load", "QInductorCompile", "QInductorKernelConfig", "Sample", "QInductorStatus"]
    prompt = {name: {"class_type": name, "inputs": defaults_of(name)} for name in chain}
    for source, name in itertools.pairwise(chain):
        prompt[name]["inputs"]["after" if name == chain[-1] else "model"] = [source, 0]
    assert asyncio.run(execution.validate_prompt("chain", prompt, None))[0]
    executor = execution.PromptExecutor(mock.Mock(client_id=None), cache_args={"ram": 0, "ram_inactive": 0})
    executor.execute(prompt, "chain", {}, chain[-1:])
    assert executor.success
    assert set(rewriter.layers.values()) == {"nvfp4"}
    assert str(rewriter.options.tile) == "128x128x64 group=8 warps=4 stages=4"
    assert executor.history_result["outputs"][chain[-1]]["text"][0].startswith("qinductor: ")


def test_comfyui_accepts_the_example_workflow(monkeypatch):
    import folder_paths

    for extra in ("nodes_sd3", "nodes_preview_any"):
        assert asyncio.run(
            nodes.load_custom_node(str(Path(nodes.__file__).with_name("comfy_extras") / f"{extra}.py"))
        )
    workflow = json.loads((ROOT / "example_workflows" / "flux.json").read_text(encoding="utf-8"))
    values = [value for node in workflow["nodes"] for value in node["widgets_values"]]
    monkeypatch.setattr(
        folder_paths, "get_filename_list", lambda _: [v for v in values if ".safet" in str(v)]
    )
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs = {given["name"]: sources[given["link"]] for given in node["inputs"]}
        widgets = [
            name
            for name in nodes.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()["required"]
            if name not in inputs
        ]
        inputs |= zip(widgets, (value for value in node["widgets_values"] if value != "fixed"), strict=True)
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    valid, _, outputs, errors = asyncio.run(execution.validate_prompt("example", prompt, None))
    assert (valid, len(outputs), errors) == (True, 3, {})
