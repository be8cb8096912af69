"""Convolutions: a VAE's ResNet block, FLUX's VAE decoder and a step of SDXL's UNet, against compiled bf16.

    python benchmarks/conv.py block vae unet

Weights are random and channels last. Each model is compiled whole, and timed as it is called.
Without a `--mode` it is also captured as one CUDA graph, whose time leaves the launches out.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.resnet import ResnetBlock2D
from harness import kernel_times, machine, microseconds, print_table, sqnr, sustained

import qinductor

Model = tuple[torch.nn.Module, Callable[[], torch.Tensor]]
# With random weights the decoder amplifies errors: bfloat16 itself is 34 dB from float32.
LEAST_SQNR = {"block": 30, "vae": 10, "unet": 15}
# The options of `quantize_` and of `torch.compile`; None for what is not used, or for stock Inductor.
CONTENDERS: dict[str, tuple[dict[str, Any] | None, dict[str, Any] | None]] = {
    "bf16": (None, None),
    "default": (None, {}),
    "fp8": (None, {"scheme": "fp8", "conv": True}),
    "int8": (None, {"scheme": "int8", "conv": True}),
    "quantize_fp8": ({"scheme": "fp8", "conv": True}, {}),
}


def image(*size: int) -> torch.Tensor:
    return torch.randn(size).contiguous(memory_format=torch.channels_last)


def block(side: int) -> Model:
    model, x = ResnetBlock2D(in_channels=512, temb_channels=None), image(1, 512, side // 4, side // 4)
    return model, lambda: model(x, None)


def vae(side: int) -> Model:
    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
    ).decoder
    latents = image(1, 16, side // 8, side // 8)
    return model, lambda: model(latents)


def unet(side: int) -> Model:
    """A batch of two, as with classifier-free guidance."""
    model = UNet2DConditionModel(
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[320, 640, 1280],
        transformer_layers_per_block=[1, 2, 10],
        attention_head_dim=[5, 10, 20],
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    arguments = image(2, 4, side // 8, side // 8), torch.tensor([500]), torch.randn(2, 77, 2048)
    added = {"text_embeds": torch.randn(2, 1280), "time_ids": torch.randn(2, 6)}
    return model, lambda: model(*arguments, added_cond_kwargs=added).sample


MODELS = {"block": block, "vae": vae, "unet": unet}


def build(name: str, side: int) -> Model:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model, step = MODELS[name](side)
    torch.set_default_dtype(torch.float32)
    return model.eval().to(memory_format=torch.channels_last), step


@torch.no_grad()
def measure(name: str, contender: str, side: int, mode: str | None) -> dict[str, Any]:
    torch.compiler.reset()
    gc.collect()
    model, step = build(name, side)
    expected = step().cpu()
    stored, options = CONTENDERS[contender]
    if stored is not None:
        qinductor.quantize_(model, **stored)
    if options is None:
        model.compile(mode=mode, fullgraph=True)
    else:
        model.compile(backend="qinductor", options={**options, "mode": mode}, fullgraph=True)
    start = time.perf_counter()
    decibels = sqnr(step().cpu(), expected)
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - start, "sqnr_db": decibels}
    if not decibels > LEAST_SQNR[name]:
        raise SystemExit(f"{contender} is wrong on the {name}: {decibels:.1f} dB")

    torch.cuda.reset_peak_memory_stats()
    repeats = 1000 if name == "block" else 20
    result["ms"] = sustained(step, warmup=repeats // 2, repeats=repeats)["median"]
    result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    result["captured_ms"] = None if mode else microseconds(step, 1, repeats) / 1000
    if not sqnr(step().cpu(), expected) > decibels - 1:
        raise SystemExit(f"{contender} is wrong on the {name} after many calls")
    return result | {"kernels": kernel_times(step), "report": str(qinductor.report())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--side", type=int, default=1024, help="of the picture, in pixels")
    parser.add_argument("--mode", help="torch.compile's, such as reduce-overhead")
    parser.add_argument("--json", type=Path, help="write every figure, kernel profile and report here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device with FP8.")

    results, rows = {}, []
    for name in args.models:
        for contender in (c for c in args.only if name == "unet" or c != "default"):
            result = results[f"{name} {contender}"] = measure(name, contender, args.side, args.mode)
            rows.append([
                name,
                contender,
                *(f"{result[key]:.3f}" if result[key] else "" for key in ("ms", "captured_ms")),
                f"{result['peak_gib']:.2f}",
                *(f"{result[key]:.1f}" for key in ("sqnr_db", "first_call_s")),
            ])  # fmt: skip
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    print(machine("diffusers"))
    print_table(["", "", "ms", "Captured, ms", "Peak, GiB", "dB", "First call, s"], rows)


if __name__ == "__main__":
    main()
