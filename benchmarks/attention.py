"""One layer's attention at FLUX's size, with its quantizing and its choice of blocks, on one GPU.

python benchmarks/attention.py [--tokens 4608 16896]
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from harness import kernel_times, machine, microseconds, print_table, sqnr

import qinductor
from qinductor.autotune import selector
from qinductor.ops import attention

HEADS, WIDTH, TEXT_TOKENS = 24, 128, 512
LEAST_SQNR = 20


def layer(qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = qkv.unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def masked(qkv: torch.Tensor, schedule: qinductor.SpikeSchedule) -> torch.Tensor:
    """The definition of a sparse step, a head at a time."""
    selection = torch.tensor([schedule.tau, schedule.cap_pct, TEXT_TOKENS, 0], device=qkv.device)
    results = []
    for q, k, v in qkv.unflatten(-1, (3, HEADS, 1, WIDTH)).permute(3, 2, 0, 4, 1, 5):
        sums = (attention.pool([x], "t0", 0) for x in (q, k))
        kept = attention.SELECT_BLOCKS(*sums, q.shape[2], WIDTH**-0.5, selection)
        results.append(attention.attend(q, k, v, WIDTH**-0.5, q.dtype, 0, kept=kept))
    return torch.cat(results, 1).transpose(1, 2)


def compiled(qkv: torch.Tensor, sparse: bool, by_cudnn: bool = False, **options: Any) -> Callable[[], Any]:
    torch.compiler.reset()
    run = torch.compile(layer, backend="qinductor", dynamic=False, options=options)
    schedule = qinductor.SpikeSchedule(switch_pct=0, cache=False)
    schedule.start(1)

    def step() -> torch.Tensor:
        with schedule.step(0, text_tokens=(TEXT_TOKENS, 0)):
            return run(qkv)

    def winner(self: Any, target: Any, *_: Any) -> Any:
        return selector.cudnn.attend_cudnn if by_cudnn else None

    call = step if sparse else lambda: run(qkv)
    with mock.patch.object(selector.Autotuner, "winner", winner):
        call()
    return call


def contenders(qkv: torch.Tensor) -> Iterator[tuple[str, Callable[[], Any], torch.Tensor]]:
    exact, sparse = layer(qkv), masked(qkv, qinductor.SpikeSchedule())
    yield "SDPA, bf16", lambda: layer(qkv), exact
    yield "FP8", compiled(qkv, False, attention="fp8"), exact
    yield "FP8, `cuda_ops=False`", compiled(qkv, False, attention="fp8", cuda_ops=False), exact
    yield "Spike, bf16", compiled(qkv, True), sparse
    yield "Spike, FP8", compiled(qkv, True, attention="fp8"), sparse
    if importlib.util.find_spec("cudnn"):
        yield "FP8 by cuDNN", compiled(qkv, False, by_cudnn=True, attention="fp8"), exact


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", nargs="+", type=int, default=[4608])
    parser.add_argument("--profile", action="store_true", help="print the microseconds of each kernel")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device with FP8.")
    rows = []
    for tokens in args.tokens:
        torch.manual_seed(0)
        qkv = torch.randn(1, tokens, 3 * HEADS * WIDTH, device="cuda", dtype=torch.bfloat16)
        for name, call, expected in contenders(qkv):
            decibels = sqnr(call(), expected)
            if not decibels > LEAST_SQNR:
                raise SystemExit(f"{name} is wrong: {decibels} dB")
            kernels = kernel_times(call)
            times = [1000 * milliseconds for _, milliseconds in kernels.values()]
            figures = (max(times), sum(times), microseconds(call, calls_a_graph=10))
            rows.append([tokens, name, *(f"{figure:.0f}" for figure in figures), f"{decibels:.1f}"])
            if args.profile:
                print(rows[-1], {key[:60]: round(1000 * ms) for key, (_, ms) in kernels.items()}, flush=True)
    print(machine())
    print_table(["Tokens", "", "Attention, µs", "All kernels, µs", "Sustained, µs", "dB"], rows)


if __name__ == "__main__":
    main()
