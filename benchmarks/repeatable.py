"""FLUX's two blocks under the default options, in three processes with empty caches: the bits must agree.

    python benchmarks/repeatable.py

The processes run at once, so each one's autotuner sees other timings.
"""

import hashlib
import os
import subprocess
import sys
import tempfile

import torch
from flux import BLOCKS, block_arguments, build
from harness import machine

import qinductor

PROCESSES = 3


@torch.no_grad()
def work() -> None:
    model, inputs = build([1, 1])
    arguments, digest = block_arguments(model, inputs), hashlib.sha256()
    model.compile_repeated_blocks(backend="qinductor")
    for kind, name in BLOCKS.items():
        digest.update(
            torch.cat(getattr(model, name)[0](**arguments[kind]), 1).cpu().view(torch.uint8).numpy()
        )
    print(digest.hexdigest(), *(kernel.choice for kernel in qinductor.report().kernels), sep="\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, __file__, "--worker"],
                env=os.environ
                | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{n}", "TRITON_CACHE_DIR": f"{folder}/t{n}"},
                stdout=subprocess.PIPE,
                text=True,
            )
            for n in range(PROCESSES)
        ]
        digests, *choices = zip(*(worker.communicate()[0].splitlines() for worker in workers), strict=True)
    print(machine("diffusers"))
    print(f"Other tiles won in {sum(len({*x}) > 1 for x in choices)} of {len(choices)} kernels.")
    print(*digests, sep="\n")
    if len({*digests}) > 1:
        raise SystemExit("The outputs differ.")


if __name__ == "__main__":
    work() if "--worker" in sys.argv else main()
