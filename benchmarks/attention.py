"""One layer's attention at FLUX's size, with its quantizing and its choice of blocks, on one GPU.

python benchmarks/attention.py [--tokens 4608 32760]
python benchmarks/attention.py --masked    # exact, over the padded prompts of Krea 2 and LTX-2
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import recipes
import torch
import torch.nn.functional as F
from harness import kernel_times, machine, microseconds, print_table, sqnr

import qinductor
from qinductor.autotune import selector
from qinductor.ops.key_blocks import Selection
from qinductor.passes.attention import exact as exact_passes

HEADS, WIDTH, TEXT_TOKENS, QUARTER = 24, 128, 512, 0.25
LEAST_SQNR, LEAST_EXACT_SQNR = 20, 40
Contender = tuple[str, Callable[[], Any], torch.Tensor]  # its name, its call and its right answer


class Padded(NamedTuple):
    """Attention whose first keys are a padded prompt."""

    queries: int
    keys: int
    heads: int
    key_heads: int
    width: int
    padding: slice
    additive: bool


PADDED = {
    "Krea 2": Padded(4608, 4608, 48, 12, 128, slice(77, 512), additive=False),
    "LTX-2, video": Padded(6144, 1024, 32, 32, 128, slice(200, 1024), additive=True),
    "LTX-2, audio": Padded(126, 1024, 32, 32, 64, slice(200, 1024), additive=True),
}


def layer(qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = qkv.unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def spike(qkv: torch.Tensor) -> torch.Tensor:
    """The definition of a sparse step, a head at a time."""
    heads = qkv.unflatten(-1, (3, HEADS, 1, WIDTH)).permute(3, 2, 0, 4, 1, 5)
    selection = Selection(1, 0, QUARTER, TEXT_TOKENS, 0)
    return torch.cat([recipes.spike(q, k, v, selection) for q, k, v in heads], 1).transpose(1, 2)


def compiled(qkv: torch.Tensor, sparse: bool, by_cudnn: bool = False, **options: Any) -> Callable[[], Any]:
    torch.compiler.reset()
    run = torch.compile(layer, backend="qinductor", dynamic=False, options=options)
    schedule = qinductor.SpikeSchedule(switch_pct=0, tau=0, cap_pct=QUARTER, cache=False)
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


def contenders(tokens: int) -> Iterator[Contender]:
    qkv = torch.randn(1, tokens, 3 * HEADS * WIDTH, device="cuda", dtype=torch.bfloat16)
    exact, sparse = layer(qkv), spike(qkv)
    yield "SDPA, bf16", lambda: layer(qkv), exact
    for kind in ("int8", "fp8"):
        yield kind, compiled(qkv, False, attention=kind), exact
        yield f"{kind}, `cuda_ops=False`", compiled(qkv, False, attention=kind, cuda_ops=False), exact
    for kind in ("exact", "int8"):
        yield f"A quarter of the blocks, {kind}", compiled(qkv, True, attention=kind), sparse
    if importlib.util.find_spec("cudnn"):
        yield "FP8 by cuDNN", compiled(qkv, False, by_cudnn=True, attention="fp8"), exact


def grouped_layer(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """On ``[B, S, H, D]``, as diffusers writes it."""
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (x.repeat_interleave(group, dim=2) for x in (k, v))
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2)


def padded_contenders(case: Padded, device: str = "cuda") -> Iterator[Contender]:
    sizes = [(case.queries, case.heads), *[(case.keys, case.key_heads)] * 2]
    q, k, v = (torch.randn(1, *size, case.width, device=device, dtype=torch.bfloat16) for size in sizes)
    live = torch.ones(case.keys, dtype=torch.bool, device=device)
    live[case.padding] = False
    mask = live.view(1, 1, 1, -1)
    if case.additive:
        mask = (~mask * -10000).to(q.dtype).repeat(1, case.heads, 1, 1)
    kept = k[:, live], v[:, live]
    of_kept, of_all = (grouped_layer(q.float(), *(x.float() for x in pair)) for pair in (kept, (k, v)))

    torch.compiler.reset()
    stock = torch.compile(grouped_layer, dynamic=False)
    yield "Inductor, with the mask", partial(stock, q, k, v, mask), of_kept
    yield "Inductor, with no mask", partial(stock, q, k, v), of_all
    yield "Inductor, the kept keys alone", partial(stock, q, *kept), of_kept

    ours = torch.compile(grouped_layer, backend="qinductor", dynamic=False, options={"scheme": "none"})
    with mock.patch.object(exact_passes, "FEWEST_QUERIES", 0):
        ours(q, k, v, mask)
    if not qinductor.report().fusions["masked attention"]:
        raise SystemExit(f"qinductor did not take the call: {qinductor.report().notes}")
    forced = ", forced" * (case.queries < exact_passes.FEWEST_QUERIES)
    yield f"qinductor, with the mask{forced}", partial(ours, q, k, v, mask), of_kept
    yield "qinductor, with no mask", partial(ours, q, k, v), of_all


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", nargs="+", type=int, default=[4608])
    parser.add_argument("--masked", action="store_true", help="time exact attention under a mask instead")
    parser.add_argument("--profile", action="store_true", help="print the microseconds of each kernel")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, with FP8 unless it is `--masked`.")
    if args.masked:
        races = {model: padded_contenders(case) for model, case in PADDED.items()}
    else:
        races = {str(tokens): contenders(tokens) for tokens in args.tokens}
    rows = []
    for label, race in races.items():
        torch.manual_seed(0)
        for name, call, expected in race:
            decibels = sqnr(call(), expected)
            if not decibels > (LEAST_EXACT_SQNR if args.masked else LEAST_SQNR):
                raise SystemExit(f"{name} is wrong: {decibels} dB")
            kernels = kernel_times(call)
            times = [1000 * milliseconds for _, milliseconds in kernels.values()]
            figures = (max(times), sum(times), microseconds(call, calls_a_graph=10))
            rows.append([label, name, *(f"{figure:.0f}" for figure in figures), f"{decibels:.1f}"])
            if args.profile:
                print(rows[-1], {key[:60]: round(1000 * ms) for key, (_, ms) in kernels.items()}, flush=True)
    print(machine())
    first = "Model" if args.masked else "Tokens"
    print_table([first, "", "Attention, µs", "All kernels, µs", "Sustained, µs", "dB"], rows)


if __name__ == "__main__":
    main()
