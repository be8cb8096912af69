"""The error of 8-bit and sparse attention on each layer's q, k and v in pretrained models.

    python benchmarks/attention_error.py [--models DINOv2-S] [--captures FOLDER]

Each cell gives the mean dB of the layers against float32, and the worst layer's. Without a GPU,
qinductor's rows run by their definitions, which do not round the softmax's weights.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import captured
import recipes
import torch
import torch.nn.functional as F
from harness import machine, print_table, sqnr
from torch import Tensor

import qinductor
from qinductor.ops.key_blocks import Selection

DEVICE, QUARTER = "cuda" if torch.cuda.is_available() else "cpu", 0.25
Attention = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def exact(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def ours(**options: Any) -> Attention:
    torch.compiler.reset()
    return torch.compile(exact, backend="qinductor", dynamic=False, options={"scheme": "none", **options})


def widened(attend: Attention, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """These heads are 64 wide, and the CUDA kernel takes 128. A head twice over has the same attention."""
    q, k, v = (x.repeat(1, 1, 1, 2) for x in (q.float() * 0.5**0.5, k, v))
    return attend(q, k.float(), v.float(), causal).chunk(2, -1)[0]


def sparse(attend: Attention, *call: Any) -> Tensor:
    schedule = qinductor.SpikeSchedule(switch_pct=0, tau=0, cap_pct=QUARTER, cache=False)
    schedule.start(1)
    with schedule.step(0):
        return attend(*call)


def contenders(causal: bool) -> Iterator[tuple[str, Attention]]:
    yield "SageAttention 2, simulated", recipes.sage_attention_2
    for kind in ("int8", "fp8"):
        yield (
            f"`{kind}`, {'Triton' if DEVICE == 'cuda' else 'definition'}",
            ours(attention=kind, cuda_ops=False),
        )
        if DEVICE == "cuda" and not causal:
            yield f"`{kind}`, CUDA", partial(widened, ours(attention=kind))
    if not causal:
        yield (
            "A quarter of the blocks by their means, the rest dropped",
            lambda *call: recipes.dropping_blocks(*call[:3], QUARTER),
        )
        yield "A quarter of the blocks by qinductor", partial(sparse, ours())


def calls_of(name: str, folder: Path | None) -> list[Any]:
    """In bfloat16, as a model that is run for speed has them."""
    file = folder and folder / f"{name}.pt"
    if file and file.exists():
        return torch.load(file, map_location=DEVICE)
    calls = [
        (*(x.to(DEVICE, torch.bfloat16) for x in call[:3]), call.causal) for call in captured.calls_of(name)
    ]
    if file:
        torch.save(calls, file)
    return calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=captured.MODELS, default=[*captured.MODELS])
    parser.add_argument("--captures", type=Path, help="a folder that keeps the heads for a later run")
    args = parser.parse_args()
    cells: dict[str, dict[str, str]] = {}
    for model in args.models:
        calls = calls_of(model, args.captures)
        expected = [exact(q.float(), k.float(), v.float(), causal) for q, k, v, causal in calls]
        for name, attend in contenders(causal := calls[0][3]):
            decibels = [
                sqnr(attend(*call).bfloat16(), wanted) for call, wanted in zip(calls, expected, strict=True)
            ]
            cells.setdefault(name, {})[model] = f"{statistics.mean(decibels):.1f} ({min(decibels):.1f})"
        if not causal:
            shares = (recipes.share_kept(q, k, Selection(1, 0, QUARTER, 0, 0)) for q, k, *_ in calls)
            cells.setdefault("Its share of the blocks", {})[model] = f"{statistics.mean(shares):.0%}"
    print(machine("transformers"))
    print_table(
        ["", *args.models],
        [[name, *(row.get(model, "") for model in args.models)] for name, row in cells.items()],
    )


if __name__ == "__main__":
    main()
