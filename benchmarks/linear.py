"""One square linear layer against compiled bfloat16, to find the sizes at which quantizing pays.

    python benchmarks/linear.py

No producer is fused into the quantizing pass here, so this is the least that a layer gains.
"""

import argparse
import itertools
from functools import partial

import torch
from harness import machine, microseconds, print_table, sqnr

CALLS_A_GRAPH = 50


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[4096])
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 1024, 1536, 3072])
    args = parser.parse_args()
    table = []
    for rows, width in itertools.product(args.rows, args.widths):
        torch.compiler.reset()
        layer = torch.nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
        runs = [torch.compile(layer)]
        for scheme in ("fp8", "int8"):
            runs.append(
                torch.compile(layer, backend="qinductor", options={"scheme": scheme, "min_features": 0})
            )
        if not all(sqnr(run(x), layer(x)) > 25 for run in runs):
            raise SystemExit(f"A result is wrong at width {width}.")
        table.append([rows, width, *(f"{microseconds(partial(run, x), CALLS_A_GRAPH):.1f}" for run in runs)])
    print(machine())
    print_table(["Rows", "Width", "Inductor bf16, µs", "FP8, µs", "INT8, µs"], table)


if __name__ == "__main__":
    main()
