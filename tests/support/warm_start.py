"""One process of ``test_caches``: runs each job on eight equal blocks, and prints what it cost as JSON."""

import hashlib
import json
import os
import sys
from unittest import mock

import conftest
import torch
from helpers import DEVICE, sqnr
from torch._dynamo.utils import counters

import qinductor
from qinductor import _torch


def run(job):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.GELU("tanh"), torch.nn.Linear(64, 64)).to(DEVICE) for _ in range(8)
    ]
    x = torch.randn(20, 64, device=DEVICE)
    expected = torch.stack([block(x) for block in blocks])
    options = {} if conftest.GPU else {"cpu_backend": "triton", "compile_threads": 1}
    backend = "qinductor" if job.get("scheme") else "inductor"
    if job.get("scheme"):
        options |= {"scheme": job["scheme"], "min_features": 0}
    # Inductor's own count of tunings is among the counters that a cache hit replays.
    tuning = mock.patch.object(_torch, "autotune", wraps=_torch.autotune)
    with mock.patch.dict(os.environ, job.get("environ", {})), tuning as autotune:
        actual = torch.stack([torch.compile(block, backend=backend, options=options)(x) for block in blocks])
    return {
        "sqnr": sqnr(actual, expected, -1),
        "output": hashlib.sha256(actual.cpu().numpy().tobytes()).hexdigest(),
        "graphs": counters["stats"]["unique_graphs"],
        "compiled": counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_bypass"],
        "traced": counters["aot_autograd"]["autograd_cache_miss"]
        + counters["aot_autograd"]["autograd_cache_bypass"],
        "tuned": autotune.call_count,
        "kernels": [kernel.choice for kernel in qinductor.report().kernels],
    }


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps([run(job) for job in json.loads(sys.argv[1])]))
