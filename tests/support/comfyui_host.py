"""Starts the ComfyUI in ``COMFYUI_HOME`` and runs the nodes in it. Import this before ``comfy``."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import Rewriter
from models import comfyui_sized_flux

import qinductor
from qinductor import cli
from qinductor.integrations.comfyui import blocks
from qinductor.options import Options

sys.path.insert(0, os.environ["COMFYUI_HOME"])
from comfy.cli_args import args

args.cpu = not torch.cuda.is_available()
args.use_pytorch_cross_attention = True  # as on a GPU

import comfy.model_management  # noqa: E402
import comfy.quant_ops  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import nodes  # noqa: E402

ROOT = Path(__file__).parents[2]
assert asyncio.run(nodes.load_custom_node(str(ROOT)))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    qinductor.save(comfyui_sized_flux(single_layers=3), folder / "float.safetensors")

    def load(scheme="float", dtype=torch.float32):
        file = folder / f"{scheme}.safetensors"
        if not file.exists():
            command = ["convert", str(folder / "float.safetensors"), str(file), "--scheme", scheme]
            # On a GPU, ComfyUI fails on the e5m2 layers that it runs itself: those outside the blocks.
            outside = ["--skip", "*_in*", "--skip", "final_layer*"] if "e5m2" in scheme else []
            assert not cli.main([*command, "--min-features", "0", *outside])
        return comfy.sd.load_diffusion_model(str(file), {"dtype": dtype})

    return load


@pytest.fixture(autouse=True)
def as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield
        comfy.model_management.unload_all_models()


@pytest.fixture
def rewriter(monkeypatch):
    """Leaves out Inductor, which takes most of the time."""
    rewriter = Rewriter(None)

    def backend(gm, inputs, options):
        rewriter.options = Options.read(options, {})
        return rewriter.backend(gm, inputs)

    monkeypatch.setattr(blocks, "backend", backend)
    return rewriter


def defaults_of(name):
    required = nodes.NODE_CLASS_MAPPINGS[name].INPUT_TYPES()["required"]
    return {key: spec[1]["default"] for key, spec in required.items() if spec[1:]}


def run_node(name, **given):
    node = nodes.NODE_CLASS_MAPPINGS[name]
    return getattr(node(), node.FUNCTION)(**defaults_of(name) | given)


def compile_node(model, **given):
    return run_node("QInductorCompile", model=model, min_features=0, **given)[0]


def sample(model, channels=16, steps=2, side=12):
    generator = torch.Generator().manual_seed(0)
    noise, text, pooled = (
        torch.randn(*s, generator=generator) for s in ((1, channels, side, side), (1, 20, 256), (1, 768))
    )
    prompt = [[text, {"pooled_output": pooled, "guidance": 3.5}]]
    latent = comfy.sample.sample(
        model, noise, steps, 1.0, "euler", "simple", prompt, prompt, 0 * noise, disable_pbar=True
    )
    return model.model.process_latent_in(latent) - noise


def with_lora(model, strength=1.0, apply=comfy.sd.load_lora_for_models):
    generator, lora = torch.Generator().manual_seed(1), {}
    for name, layer in model.model.named_modules():
        if name.endswith(("linear1", "linear2", "qkv")):
            lora[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, 4, generator=generator) / 4
            lora[f"{name}.lora_down.weight"] = torch.randn(4, layer.in_features, generator=generator) / 4
    return apply(model, None, lora, strength, 0)[0]
