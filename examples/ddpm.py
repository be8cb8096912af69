"""Sample a small diffusion model in float and with quantized convolutions, and write both grids as a PNG.

    ./dev example ddpm --scheme int8 --output samples.png

The float grid is on the left. The model is a download of 143 MB.
"""

import argparse
from collections import Counter
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from PIL import Image

import qinductor


def sample(unet: Any, scheduler: DDIMScheduler, noise: torch.Tensor) -> torch.Tensor:
    """Pictures from 0 to 1."""
    x = noise
    for step in scheduler.timesteps:
        x = scheduler.step(unet(x, step.to(x.device)).sample, step, x).prev_sample
    return (x / 2 + 0.5).clamp(0, 1).cpu()


def count_products(unet: Any, noise: torch.Tensor) -> Counter[str]:
    """The multiplications of each convolution in one step."""
    counts = Counter[str]()
    hooks = [
        layer.register_forward_hook(
            lambda m, _, y, name=name: counts.update({name: y.numel() * m.weight[0].numel()})
        )
        for name, layer in unet.named_modules()
        if isinstance(layer, torch.nn.Conv2d)
    ]
    unet(noise, 0)
    for hook in hooks:
        hook.remove()
    return counts


def grid(pictures: torch.Tensor, side: int) -> torch.Tensor:
    """``[height, width, 3]``, with a white margin."""
    rows = pictures.unflatten(0, (side, side)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return torch.nn.functional.pad(rows, (0, 0, 4, 4, 4, 4), value=1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a name on the hub, or a folder")
    parser.add_argument("--scheme", default="auto")
    parser.add_argument("--side", type=int, default=4, help="pictures along each side of a grid")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="ddpm.png")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet = UNet2DModel.from_pretrained(args.model).eval().to(device, memory_format=torch.channels_last)
    scheduler = DDIMScheduler.from_pretrained(args.model)
    scheduler.set_timesteps(args.steps)
    size = (args.side**2, unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)

    products, exact = count_products(unet, noise), sample(unet, scheduler, noise)
    unet.compile(backend="qinductor", options={"scheme": args.scheme, "conv": True})
    quantized = sample(unet, scheduler, noise)

    both = torch.cat([grid(exact, args.side), grid(quantized, args.side)], dim=1)
    Image.fromarray((both * 255).round().byte().numpy()).save(args.output)
    report = qinductor.report()
    share = sum(products[layer.name] for layer in report.layers if layer.scheme) / products.total()
    errors = (quantized - exact).square().mean((1, 2, 3))
    overall, worst = (-10 * error.log10() for error in (errors.mean(), errors.max()))
    print(report, end="\n\n")
    print(f"{share:.1%} of the convolutions' FLOPs are quantized.")
    print(f"PSNR: {overall:.1f} dB, and {worst:.1f} for the worst picture.")
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    main()
