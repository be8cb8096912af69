"""One square linear layer with dynamic rows, against compiled bfloat16, at every power of two.

    python benchmarks/dynamic.py

Both are compiled with `dynamic=True` and their default options, and first called with `--first` rows.
"""

import argparse
from functools import partial

import torch
from harness import machine, microseconds, print_table, sqnr

LEAST_SQNR = 30


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 4096])
    parser.add_argument("--first", type=int, default=4096)
    args = parser.parse_args()
    table: dict[int, list[str]] = {2**power: [] for power in range(16)}
    for width in args.widths:
        torch.compiler.reset()
        layer = torch.nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
        runs = [torch.compile(layer, backend=name, dynamic=True) for name in ("inductor", "qinductor")]
        for rows in (args.first, *table):
            x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
            if not all(sqnr(run(x), layer(x)) > LEAST_SQNR for run in runs):
                raise SystemExit(f"A result is wrong at {rows} x {width}.")
        for rows, cells in table.items():
            x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
            theirs, ours = (microseconds(partial(run, x), 50 if rows <= 1024 else 4, 20) for run in runs)
            cells += [f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}"]
    print(machine())
    header = [
        text for width in args.widths for text in (f"Width {width}: bf16, µs", "qinductor, µs", "Speed")
    ]
    print_table(["Rows", *header], [[rows, *cells] for rows, cells in table.items()])


if __name__ == "__main__":
    main()
