"""One square linear layer against compiled bfloat16, to find the width from which quantizing pays.

    python benchmarks/linear.py

No producer is fused into the quantizing pass here, so this is the least that a layer gains.
"""

import argparse
from collections.abc import Callable

import torch
from harness import machine, print_table, sqnr, sustained

CALLS_A_GRAPH = 50


def microseconds(run: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_A_GRAPH):
            run(x)
    return sustained(graph.replay, warmup=50, repeats=50)["median"] * 1000 / CALLS_A_GRAPH


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 1024, 1536, 3072])
    args = parser.parse_args()
    table = []
    for width in args.widths:
        torch.compiler.reset()
        layer = torch.nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(args.rows, width, device="cuda", dtype=torch.bfloat16)
        runs = [torch.compile(layer)]
        for scheme in ("fp8", "int8"):
            runs.append(
                torch.compile(layer, backend="qinductor", options={"scheme": scheme, "min_features": 0})
            )
        if not all(sqnr(run(x), layer(x)) > 25 for run in runs):
            raise SystemExit(f"A result is wrong at width {width}.")
        table.append([width, *(f"{microseconds(run, x):.1f}" for run in runs)])
    print(f"{args.rows} rows; {machine()}")
    print_table(["Width", "Inductor bf16, µs", "FP8, µs", "INT8, µs"], table)


if __name__ == "__main__":
    main()
