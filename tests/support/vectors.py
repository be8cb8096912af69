"""The files in ``data``, and the models that they belong to."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

DATA = Path(__file__).parents[1] / "data"


def path(name):
    return DATA / f"{name}.safetensors"


def tensors(name):
    return load_file(path(name))


def metadata(name, key):
    with safe_open(path(name), "pt") as file:
        return json.loads(file.metadata()[key])


def cases(*names):
    return [(name, case) for name in names for case in metadata(name, "cases")]


def case(name, case):
    """A layer's tensors as a checkpoint of that one layer holds them, and what upstream made of it."""
    everything = tensors(name)
    return tuple(
        {key.removeprefix(prefix): value for key, value in everything.items() if key.startswith(prefix)}
        for prefix in (f"{case}.", f"ref.{case}.")
    )


def marker(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


class Stack(nn.Module):
    def __init__(self, dims, bias=None):
        super().__init__()
        bias = bias or [True] * (len(dims) - 1)
        self.layers = nn.ModuleList(map(nn.Linear, dims, dims[1:], bias))
        self.norm = nn.LayerNorm(dims[-1])

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = F.gelu(layer(x), approximate="tanh")
        return self.norm(self.layers[-1](x))


def stack_for(name, dtype=torch.float32, device="meta"):
    with torch.device(device):
        return Stack(metadata(f"{name}.ref", "dims"), metadata(f"{name}.ref", "bias")).to(dtype)


def tiny_flux(device="meta"):
    from diffusers import FluxTransformer2DModel

    with torch.device(device):
        return FluxTransformer2DModel(**metadata("ckpt_flux_tiny.ref", "diffusers_config")).eval()


def flux_inputs(device="cpu"):
    given = {name: value.to(device).float() for name, value in tensors("ckpt_flux_tiny.ref").items()}
    return {
        "hidden_states": given["img"],
        "encoder_hidden_states": given["txt"],
        "pooled_projections": given["pooled"],
        "timestep": given["timesteps"],
        "guidance": given["guidance"],
        "img_ids": given["img_ids"].reshape(-1, *given["img_ids"].shape[-2:])[0],
        "txt_ids": given["txt_ids"].reshape(-1, *given["txt_ids"].shape[-2:])[0],
    }
