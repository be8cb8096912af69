"""The examples in the user's manual run.

Tiny random models take the place of downloaded ones. Without a GPU, "cuda" is read as "cpu", and a rewritten
graph runs eagerly in place of the code that Inductor would make of it.
"""

import copy
import json
import re
import shlex
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
import transformers
from families import generate, tiny_pipeline
from helpers import DEVICE, schemes, sqnr
from manual import FENCE, MANUAL, anchors, read
from models import flux_block, tiny_flux, tiny_flux_inputs, tiny_llama
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import nn
from torch._inductor.graph import GraphLowering
from torch.testing._internal.distributed.fake_pg import FakeStore

import qinductor
from qinductor import _torch, cli, layouts, lowerings
from qinductor.lowerings.choices import Chosen
from qinductor.weights import watch


def blocks(language):
    """The code of each section that has some, by its page and anchor."""
    found = {}
    for page in MANUAL:
        for block in FENCE.finditer(text := read(page)):
            if block[1] == language:
                place = f"{page.name}#{anchors(text[: block.start()])[-1]}"
                found[place] = found.get(place, "") + block[2]
    return found


TESTED = set()


def example(*places):
    """Gives the test a function `run`, which runs the section's Python code and returns its variables."""
    TESTED.update(places)
    return pytest.mark.parametrize("run", places, indirect=True)


@pytest.fixture
def run(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QINDUCTOR_MIN_FEATURES", "0")
    if DEVICE.type == "cpu" and "kernels" not in request.fixturenames:
        monkeypatch.setattr(lowerings, "compile_graph", lambda gm, *_: (gm, Chosen()))
        monkeypatch.setattr(_torch, "compile_fx", lambda gm, *_, **__: gm)
    source = blocks("python")[request.param].replace('"cuda"', f'"{DEVICE.type}"')

    def run(**given):
        variables = given if "import torch\n" in source else {"torch": torch, "qinductor": qinductor, **given}
        with torch.enable_grad():  # as in a new interpreter
            exec(compile(source, request.param, "exec"), variables)
        return SimpleNamespace(**variables)

    return run


@pytest.fixture
def pipe(monkeypatch):
    """Its one block has six layers, of which one is for modulation."""
    pipeline = tiny_pipeline()
    pipeline.transformer, pipeline.default_sample_size = tiny_flux(0, 1), 12
    call = partialmethod(type(pipeline).__call__, max_sequence_length=20, num_inference_steps=2)
    monkeypatch.setattr(type(pipeline), "__call__", call)
    return pipeline.to(DEVICE)


@pytest.fixture
def loras(run):
    for name, rank in (("watercolor", 4), ("charcoal", 8)):
        model = tiny_flux(0, 1)
        model.add_adapter(LoraConfig(r=rank, target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
        factors = get_peft_model_state_dict(model)
        save_file({f"transformer.{key}": 4 * x for key, x in factors.items()}, f"{name}.safetensors")


def quantized():
    return {layer.name for layer in qinductor.report().layers if layer.scheme}


def test_every_example_has_a_test():
    assert set(blocks("python")) == TESTED


@example("README.md#qinductor")
def test_the_readmes_report_is_the_real_one(run, monkeypatch):
    """The block is lowered at its full size and under the default options, but no code is made or run."""
    monkeypatch.undo()
    monkeypatch.setattr(GraphLowering, "compile_to_module", mock.Mock(side_effect=RuntimeError("lowered")))
    compile_fx = _torch.compile_fx

    def lower(*args, **kwargs):
        with pytest.raises(Exception, match="lowered"):
            compile_fx(*args, **kwargs)

    monkeypatch.setattr(_torch, "compile_fx", lower)
    monkeypatch.setattr(watch, "reading", lambda *_: mock.Mock(side_effect=InterruptedError))
    with torch.device("meta"):
        block = flux_block("diffusers", "single", 24, 128, device="meta")[0]
    model = run(model=block.to_empty(device="cpu")).model
    tokens = [torch.randn(1, count, 3072, dtype=torch.bfloat16) for count in (14, 5)]
    with torch._inductor.config.patch(fx_graph_cache=False), pytest.raises(InterruptedError):
        model(*tokens, tokens[0][:, 0], (torch.rand(19, 128), torch.rand(19, 128)))
    shown = blocks("text")["README.md#qinductor"]
    assert str(qinductor.report())[: len(shown)] == shown


@example("quickstart.md#compile-a-model")
def test_the_quick_start_draws_a_picture(run, pipe, monkeypatch, capsys):
    monkeypatch.setattr(
        diffusers.FluxPipeline, "from_pretrained", lambda _, torch_dtype: pipe.to(torch_dtype)
    )
    run()
    assert Path("fox.png").exists()
    assert "5 of 6 linear layers quantized" in capsys.readouterr().out


@example("quickstart.md#set-options")
def test_a_plain_module_is_wide_enough_for_the_defaults(run, monkeypatch):
    monkeypatch.delenv("QINDUCTOR_MIN_FEATURES")
    assert run().output.isfinite().all()
    assert schemes() == ["int8"]


@example("diffusers.md#compile-a-pipeline")
def test_a_pipeline_and_its_text_encoder_are_quantized(run, pipe):
    run(pipe=pipe)
    assert {"attn.to_q", "encoder.block.0.layer.1.DenseReluDense.wi_0"} <= quantized()


@example("diffusers.md#leave-some-layers-in-float")
def test_the_globs_name_a_layer_of_every_block_and_of_one(run, pipe):
    pipe.transformer = tiny_flux(0, 2).to(DEVICE)
    run(pipe=pipe)
    generate(pipe, steps=1)
    report = qinductor.report()
    assert list(report.skips.values()) == [True, True]
    skipped = [layer.name for layer in report.layers if "skip" in (layer.reason or "")]
    assert sorted(skipped) == ["attn.to_q"] * 2 + ["proj_out"]


@example("diffusers.md#loras")
def test_a_lora_is_fused_around(run, pipe, loras):
    run(pipe=pipe)
    assert "attn.to_v.base_layer" in quantized()
    assert [name for name in qinductor.report().fusions if "lora+" in name]


@example("diffusers.md#swapping-loras")
def test_a_hot_swap_compiles_nothing(run, pipe, loras):
    graphs = []
    pipe.transformer.register_forward_hook(lambda *_: graphs.append(qinductor.report().graphs))
    run(pipe=pipe)
    assert graphs == [1] * 4
    assert "attn.to_v.base_layer" in quantized()


@example("diffusers.md#memory")
def test_a_model_that_is_quantized_in_place_is_offloaded(run, pipe, monkeypatch):
    offload = partialmethod(type(pipe).enable_model_cpu_offload, device=DEVICE)
    monkeypatch.setattr(type(pipe), "enable_model_cpu_offload", offload)
    run(pipe=pipe.to("cpu"))
    report = qinductor.report()
    assert (report.graphs, report.quantizations, set(schemes())) == (1, 0, {"int8"})


@example("diffusers.md#unets-and-vaes")
def test_the_convolutions_of_a_unet_and_a_vae_are_quantized(run, pipe):
    kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = diffusers.UNet2DConditionModel(block_out_channels=[32], layers_per_block=0, **kinds)
    run(pipe=SimpleNamespace(unet=unet.to(DEVICE), vae=pipe.vae))
    latents = torch.randn(1, 4, 8, 8, device=DEVICE)
    unet(latents, 1, None), pipe.vae.decode(latents)
    layers = [layer for layer in qinductor.report().layers if layer.kind == "conv 3x3"]
    assert {layer.graph for layer in layers if layer.scheme} == {0, 1}
    assert {layer.name for layer in layers if not layer.scheme} == {"conv_in", "conv_out"}


@example("diffusers.md#several-gpus")
def test_one_rank_of_two_compiles(run, request):
    """The other rank is imaginary. ``test_distributed.py`` checks the values on real ones."""
    model = tiny_flux(0, 1).to(DEVICE)
    inputs = tiny_flux_inputs(40) | {"encoder_hidden_states": torch.randn(1, 36, 32)}
    inputs["txt_ids"] = torch.zeros(36, 3)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(dist.destroy_process_group)
    with (
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
        mock.patch.object(torch._C, "_get_accelerator", return_value=DEVICE),
    ):
        run(pipe=SimpleNamespace(transformer=model))
    model(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()})
    assert schemes().count("int8") == 5


@example("diffusers.md#models-that-torchao-or-sdnq-quantized")
def test_torchaos_layers_are_recognised(run, pipe):
    run(pipe=pipe)
    generate(pipe, steps=1)
    assert qinductor.report().fusions["recognised gemm"] == 6


@example("language-models.md#generate-text")
def test_generating_takes_two_graphs_and_spares_the_head(run, pipe, monkeypatch):
    model = tiny_llama(vocab_size=4, eos_token_id=None)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: pipe.tokenizer)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda _, dtype: model.to(dtype)
    )
    assert run().tokens.shape == (1, 3 + 32)
    assert (qinductor.report().graphs, schemes()) == (2, (["int8"] * 7 + [None]) * 2)


@example("language-models.md#use-less-memory")
def test_a_language_model_is_quantized_in_place(run):
    run(model=tiny_llama(vocab_size=4).to(DEVICE)).model(torch.tensor([[1, 2]], device=DEVICE))
    assert (qinductor.report().quantizations, schemes()) == (0, ["int8"] * 7 + [None])


@example("language-models.md#call-the-fused-activations-yourself")
def test_the_fused_activations_give_the_shapes_of_the_formats_page(run):
    made = run()
    results = (made.y, made.fp8, made.fp8_scales, made.fp4, made.fp4_scales)
    assert [x.shape for x in results] == [(64, width) for width in (1024, 1024, 8, 512, 32)]


@example("checkpoints.md#quantize-while-loading")
def test_a_model_is_quantized_as_it_loads_and_loads_again(run):
    tiny_flux(0, 1).save_pretrained("black-forest-labs/FLUX.1-dev/transformer")
    run().model(**tiny_flux_inputs(20, device=DEVICE, dtype=torch.bfloat16))
    assert (qinductor.report().quantizations, schemes()) == (0, ["int8"] * 6)


@example("quality.md#see-the-error")
def test_a_pipelines_error_is_printed_and_plotted(run, pipe, capsys):
    assert 20 < run(pipe=pipe).result.sqnr < 50
    assert "single_transformer_blocks.0.proj_out" in capsys.readouterr().out
    assert Path("errors.png").exists()


@example("quality.md#set-a-budget")
def test_a_pipeline_gets_a_plan(run, pipe):
    plan = run(pipe=pipe, run=lambda: generate(pipe, steps=1)).plan
    assert plan.sqnr >= 30
    assert {
        row.name: row.scheme for row in qinductor.report().stored if row.scheme
    }.items() <= plan.layers.items()
    assert qinductor.Plan.read(json.loads(blocks("json")["quality.md#set-a-budget"])).scheme_of("a.ff.b")


@example("quality.md#round-four-bits-better")
def test_a_pipeline_is_rounded_to_suit_its_inputs(run, pipe):
    plain = qinductor.quantize_(copy.deepcopy(pipe.transformer), scheme="asym_w4a8_int8")
    run(pipe=pipe, run=lambda: generate(pipe, steps=1))
    assert not torch.equal(*(x.proj_out.weight_codes for x in (plain, pipe.transformer)))


@example("checkpoints.md#quantize-a-model-in-place")
def test_quantizing_in_place_takes_the_modulation_layers_too(run, capsys):
    run(model=tiny_flux(0, 1).to(DEVICE)).model(**tiny_flux_inputs(20, device=DEVICE))
    assert "quantized by quantize_" in capsys.readouterr().out
    assert schemes() == ["int8"] * 6


@example("checkpoints.md#save-it")
def test_a_saved_model_loads_again(run):
    model = run(model=qinductor.quantize_(tiny_flux(), scheme="int8")).model
    loaded = qinductor.load_(tiny_flux(), "flux-int8.safetensors")
    assert torch.equal(*(each.single_transformer_blocks[0].proj_out.weight_codes for each in (model, loaded)))


@pytest.fixture
def saved(run):
    model = qinductor.quantize_(tiny_flux(0, 1), scheme="int8")
    qinductor.save(model, "flux-int8.safetensors")
    return model


@example("checkpoints.md#load-a-quantized-file")
def test_an_empty_model_is_filled(run, saved, monkeypatch):
    monkeypatch.setattr(type(saved), "load_config", lambda _, subfolder: dict(saved.config))
    inputs = tiny_flux_inputs(20, device=DEVICE, dtype=torch.bfloat16)
    assert (
        sqnr(run(qinductor=qinductor).model(**inputs)[0], saved.to(DEVICE, torch.bfloat16)(**inputs)[0]) > 30
    )
    assert schemes() == ["int8_tensorwise"] * 6


@example("checkpoints.md#read-a-file-without-a-model")
def test_a_weight_is_read_without_a_model(run, saved):
    assert sqnr(run().values, saved.single_transformer_blocks[0].proj_out.weight.clone()) > 100


@example("checkpoints.md#quantized-weights")
def test_an_undone_write_restores_the_bits(run, saved):
    before = copy.deepcopy(saved.state_dict())
    torch.testing.assert_close(run(model=saved).model.state_dict(), before, rtol=0, atol=0)


@example("attention.md#8-bit-attention")
def test_attention_runs_in_int8(run, pipe):
    run(pipe=pipe)
    generate(pipe, side=24, steps=1)
    assert qinductor.report().fusions["int8 attention"] == 1


@example("attention.md#sparse-attention-and-the-step-cache")
def test_a_schedule_follows_a_pipeline(run, pipe):
    pipe.default_sample_size = 24
    made = run(pipe=pipe)
    assert made.image != made.dense
    fusions = qinductor.report().fusions
    assert (fusions["spike attention"], fusions["cached attention"], qinductor.report().graphs) == (1, 1, 1)


@example("attention.md#use-a-schedule-in-your-own-loop")
def test_a_schedule_follows_a_loop(run):
    @torch.compile(backend="qinductor", options={"scheme": "none"})
    def model(x, timestep):
        return nn.functional.scaled_dot_product_attention(x * timestep, x, x)

    latents, timesteps = (
        torch.randn(1, 1, 640, 32).to(DEVICE, torch.bfloat16),
        torch.tensor([1, 1, 1, 0]).to(DEVICE),
    )
    noise = run(model=model, latents=latents, timesteps=timesteps).noise
    reused, own = (sqnr(noise, model(latents, timestep)) for timestep in timesteps[2:])
    assert reused > 10 > own  # the last step has the result of the one before


@example("custom-kernels.md#pin-a-tile")
def test_the_tile_is_pinned_and_printed_as_the_page_says(run, kernels):
    run(model=nn.Linear(256, 256).to(kernels)).model(torch.randn(130, 256, device=kernels))
    printed = re.search(r"prints this tile as\s`(.*?)`", read("docs/custom-kernels.md"))[1]
    assert printed in qinductor.report().layers[0].kernel


@example("custom-kernels.md#register-a-kernel")
def test_the_registered_kernel_is_checked_and_used(run, registered_ops_win, request):
    request.addfinalizer(run().candidate.remove)
    layer, x = nn.Linear(64, 64).to(DEVICE), torch.randn(20, 64, device=DEVICE)
    assert sqnr(torch.compile(layer, backend="qinductor")(x), layer(x)) > 35
    assert "my_kernels::int8_linear" in qinductor.report().layers[0].kernel


@example("formats.md#define-your-own-layout")
def test_a_layout_of_ones_own_quantizes(run, monkeypatch):
    monkeypatch.setattr(layouts, "_registry", dict(layouts._registry))
    model, x = nn.Sequential(nn.Linear(128, 64)), torch.randn(4, 128)
    assert 15 < sqnr(model(x), run(model=model).model(x)) < 30
    assert schemes() == ["quantiles"]


@example("fusions.md#hand-written-quantization")
def test_hand_written_quantization_is_recognised(run):
    a, b = torch.randn(2, 4, 256, device=DEVICE)
    codes, scales = run().silu_mul_to_fp8(a, b)
    assert sqnr((codes.float() * scales).flatten(1), nn.functional.silu(a) * b) > 28
    assert qinductor.report().fusions == {"recognised quantize": 1, "silu+mul+quantize": 1}


@example("troubleshooting.md#reading-the-report")
def test_the_report_is_queried(run, capsys):
    block, arguments, _ = flux_block("diffusers", "single", device=DEVICE)
    torch.compile(block, backend="qinductor")(*arguments)
    run()
    assert "norm.linear stayed in float: modulation layer" in capsys.readouterr().out


@pytest.mark.parametrize(
    "place",
    [
        pytest.param(place, marks=[pytest.mark.gpu] * ("qinductor tune" in code))
        for place, code in blocks("sh").items()
        if re.search("^qinductor ", code, re.MULTILINE)
    ],
)
def test_the_commands_succeed(place, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_file({"single_blocks.0.linear2.weight": torch.randn(1024, 1024)}, "flux1-dev.safetensors")
    commands = re.findall("^qinductor (.*)", blocks("sh")[place], re.MULTILINE)
    assert {cli.main(shlex.split(command)) for command in commands} == {0}
