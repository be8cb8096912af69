"""Time a function on its device."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from qinductor import _torch

_HELD_CYCLES = 50_000_000


def milliseconds(run: Callable[[], Any], device: torch.device, warmup: int = 1, runs: int = 15) -> float:
    """The median. A GPU is held up while runs are queued: in a model, too, earlier work hides launches."""
    if device.type != "cuda":
        return _torch.benchmarker.benchmark(run, device=device)
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + warmup + runs)]
        _torch.hold_gpu(_HELD_CYCLES)
        events[0].record()
        for event in events[1:]:
            run()
            event.record()
        torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events[warmup:]))
