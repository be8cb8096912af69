"""One square linear layer against compiled bfloat16, to find the sizes at which quantizing pays.

    python benchmarks/linear.py

No producer is fused into the quantizing pass here, so this is the least that a layer gains.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from harness import machine, microseconds, print_table, sqnr

CALLS_A_GRAPH = 50


def compiled(layer: Callable[..., torch.Tensor], scheme: str) -> Callable[..., torch.Tensor]:
    return torch.compile(
        layer, backend="qinductor", dynamic=False, options={"scheme": scheme, "min_features": 0}
    )


@torch._dynamo.config.patch(recompile_limit=64)
@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[4096])
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 1024, 1536, 3072])
    args = parser.parse_args()
    table = []
    for width in args.widths:
        torch.compiler.reset()
        layer = torch.nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
        static = [
            torch.compile(layer, dynamic=False),
            *(compiled(layer, scheme) for scheme in ("fp8", "int8")),
        ]
        for rows in args.rows:
            x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
            calls = [partial(run, x) for run in static]
            if not all(sqnr(call(), layer(x)) > 25 for call in calls):
                raise SystemExit(f"A result is wrong at {rows} x {width}.")
            table.append([rows, width, *(f"{microseconds(call, CALLS_A_GRAPH):.1f}" for call in calls)])
    print(machine())
    print_table(["Rows", "Width", "Inductor bf16, µs", "FP8, µs", "INT8, µs"], table)


if __name__ == "__main__":
    main()
