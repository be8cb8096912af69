"""FLUX.1-dev's blocks, quantized to INT8 by torchao: compiled by this backend and by stock Inductor.

python benchmarks/torchao_block.py
"""

import argparse
from functools import partial

import torch
from flux import BLOCKS, block_arguments, block_update, build
from harness import machine, microseconds, print_table, sqnr
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

LEAST_SQNR = 25


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    model, inputs = build([1, 1])
    table = []
    for kind, arguments in block_arguments(model, inputs).items():
        block = getattr(model, BLOCKS[kind])[0]
        exact = block_update(block, arguments)
        # torchao's INT8 product needs more than 16 rows, which the modulation layers do not have.
        quantize_(
            block,
            Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
            filter_fn=lambda module, name: (
                isinstance(module, torch.nn.Linear) and not name.startswith("norm")
            ),
        )
        runs = [torch.compile(block), torch.compile(block, backend="qinductor", options={"scheme": "none"})]
        decibels = [sqnr(block_update(run, arguments), exact) for run in runs]
        if not min(decibels) > LEAST_SQNR:
            raise SystemExit(f"A {kind} block is wrong: {decibels} dB")
        stock, ours = (microseconds(partial(run, **arguments), 4) for run in runs)
        table.append(
            [
                kind,
                f"{stock:.0f} ({decibels[0]:.1f})",
                f"{ours:.0f} ({decibels[1]:.1f})",
                f"{stock / ours:.2f}",
            ]
        )
    print(f"µs (dB of the output minus the input, to the float block); {machine('diffusers', 'torchao')}")
    print_table(["Block", "Inductor", "qinductor", "Speed-up"], table)


if __name__ == "__main__":
    main()
