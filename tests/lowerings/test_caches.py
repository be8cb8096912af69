"""A warm start compiles and tunes nothing, and never gets another setting's or another source's code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qinductor

INT8, FP8, PLAIN = {"scheme": "int8"}, {"scheme": "fp8"}, {}
PINNED = {"scheme": "int8", "environ": {"QINDUCTOR_BLOCK_M": "32", "QINDUCTOR_NUM_WARPS": "2"}}


def in_new_process(folder, *jobs):
    environ = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    environ["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, Path(__file__).parents[1] / "support" / "warm_start.py", json.dumps(jobs)]
    return json.loads(subprocess.check_output(command, env=environ, text=True).splitlines()[-1])


@pytest.mark.short
@pytest.mark.slow
def test_one_cache_folder_serves_every_setting_and_source(tmp_path):
    package = shutil.copytree(Path(qinductor.__file__).parent, tmp_path / "qinductor")
    cold = int8, fp8, pinned, plain = in_new_process(tmp_path, INT8, FP8, PINNED, PLAIN)
    assert [(run["graphs"], run["compiled"]) for run in cold] == [(1, 1)] * 4
    assert int8["tuned"] > 0
    assert 24 < fp8["sqnr"] < 35 < int8["sqnr"] < 60 < plain["sqnr"]
    assert pinned["kernels"][1].startswith("triton portable 32x")
    assert pinned["kernels"] != int8["kernels"]

    warm = in_new_process(tmp_path, PLAIN, PINNED, FP8, INT8)[::-1]
    assert warm == [run | {"compiled": 0, "traced": 0, "tuned": 0} for run in cold]

    prims = package / "templates" / "device" / "prims.py"
    prims.write_text(
        prims.read_text(encoding="utf-8").replace("half = 0.5 * x", "half = -0.5 * x"), encoding="utf-8"
    )
    edited, still_plain = in_new_process(tmp_path, INT8, PLAIN)
    assert edited["compiled"] == 1
    assert edited["sqnr"] < 0
    assert still_plain == warm[3]
