"""The time and peak memory of ``qinductor convert`` on a 4 GB file, and on one a tenth of that. Needs no GPU.

python benchmarks/convert.py [--schemes int8 nvfp4]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import print_table
from safetensors.torch import save_file

# 100 MB each in bfloat16.
SHAPE = (12288, 4096)
LAYERS = (4, 40)

# Prints the seconds after the import, and the peak of resident memory in MB before and after them.
WORKER = """
import json, re, sys, time
from qinductor import cli
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
bare, start = peak(), time.perf_counter()
assert cli.main(sys.argv[1:]) == 0
print(json.dumps([time.perf_counter() - start, bare, peak()]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--schemes", nargs="+", default=["int8", "nvfp4"])
    args = parser.parse_args()
    weight, rows = torch.randn(SHAPE).bfloat16(), []
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        for count in LAYERS:
            save_file({f"blocks.{index}.weight": weight.clone() for index in range(count)}, source)
            for scheme in args.schemes:
                command = [sys.executable, "-c", WORKER, "convert", source, target, "--scheme", scheme]
                printed = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
                seconds, bare, peak = json.loads(printed.splitlines()[-1])
                rows.append(
                    [
                        f"`{scheme}`",
                        f"{source.stat().st_size / 1e9:.1f}",
                        f"{seconds:.1f}",
                        f"{peak - bare:.0f}",
                    ]
                )
    print_table(["Scheme", "File, GB", "Time, s", "Peak above the import, MB"], sorted(rows))


if __name__ == "__main__":
    main()
