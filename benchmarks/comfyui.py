"""A step in ComfyUI from one INT8 file: its own layers, against the Compile Model node.

    python benchmarks/comfyui.py path/to/ComfyUI [--models FLUX.1 Z-Image]

Run it with ComfyUI's Python. Without a GPU, tiny models are checked and nothing is timed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import machine, print_table, sqnr, sustained
from safetensors.torch import load_file

import qinductor
from qinductor.integrations.comfyui.nodes import Compile

GPU = torch.cuda.is_available()
# Both sides round their activations, and ComfyUI also rounds each LoRA into its weight.
LEAST_SQNR = 15
TINY = {} if GPU else {"min_features": 0}


def from_int8_file(name: str) -> Any:
    from comfyui_models import Denoiser

    model = Denoiser(name, torch.bfloat16, is_real=GPU).diffusion_model
    outside = [
        child
        for child, module in model.named_children()
        if not isinstance(module, torch.nn.ModuleList) and any(x.dim() > 1 for x in module.parameters())
    ]
    with tempfile.TemporaryDirectory() as folder:
        qinductor.quantize_(model, scheme="int8", skip=outside, **TINY)
        qinductor.save(model, file := Path(folder, "int8.safetensors"))
        del model
        return Denoiser(name, torch.bfloat16, is_real=GPU, weights=load_file(file)).patcher()


def add_lora(patcher: Any) -> None:
    """Of rank 32, on every linear layer of every block but the modulations."""
    import comfy.lora

    factors, keys = {}, {}
    for name, layer in patcher.model.diffusion_model.named_modules():
        if "_blocks" in name and "mod" not in name and hasattr(layer, "in_features"):
            keys[name] = f"diffusion_model.{name}.weight"
            factors[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, 32).bfloat16() / 32
            factors[f"{name}.lora_down.weight"] = torch.randn(32, layer.in_features).bfloat16() / 64
    if not patcher.add_patches(comfy.lora.load_lora(factors, keys)):
        raise SystemExit("the LoRA patches no layer")


def race(name: str, *, in_half: bool) -> list[str]:
    from comfyui_models import step

    torch.compiler.reset()
    theirs = from_int8_file(name)
    if in_half:
        add_lora(theirs)
    (ours,) = Compile().run(theirs, attention="int8" if name == "MiniMax H3" else "exact", **TINY)
    theirs.model.to("cpu")
    theirs.patch_model(theirs.load_device, theirs.model_size() // 2 if in_half else 0)
    decibels = sqnr(step(ours), step(theirs))
    if not decibels > LEAST_SQNR:
        raise SystemExit(f"the two differ on {name}: {decibels:.1f} dB")
    times = [sustained(lambda x=x: step(x), 3, 9)["median"] if GPU else torch.nan for x in (theirs, ours)]
    label = name + ", half loaded, with a LoRA" * in_half
    return [label, *(f"{time:.1f}" for time in times), f"{times[0] / times[1]:.2f}", f"{decibels:.1f}"]


@torch.no_grad()
def main() -> None:
    models = ["FLUX.1", "Z-Image", "Krea 2", "MiniMax H3"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("home", help="ComfyUI's folder")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    given = parser.parse_args()
    sys.path.insert(0, given.home)
    from comfy.cli_args import args

    args.cpu, args.use_pytorch_cross_attention = not GPU, True
    rows = [race(name, in_half=False) for name in given.models]
    rows += [race("FLUX.1", in_half=True)] if "FLUX.1" in given.models else []
    print(machine("comfy-kitchen"))
    print_table(["", "ComfyUI, ms", "qinductor, ms", "Ratio", "dB between them"], rows)


if __name__ == "__main__":
    main()
