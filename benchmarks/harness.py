"""What the benchmarks share."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch


def sqnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Signal to noise, in dB."""
    return 20 * (expected.double().norm() / (actual.double() - expected.double()).norm()).log10().item()


def back_to_back(step: Callable[[int], object], count: int) -> list[float]:
    """Milliseconds of each numbered step, with the GPU never idle: a card at its power limit clocks down."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for index, event in enumerate(events[1:]):
        step(index)
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) for start, stop in pairwise(events)]


def sustained(step: Callable[[], object], warmup: int, repeats: int) -> dict[str, float]:
    for _ in range(warmup):
        step()
    times = back_to_back(lambda _: step(), repeats)
    return {"median": statistics.median(times), "min": min(times), "max": max(times)}


def microseconds(call: Callable[[], object], calls_a_graph: int, repeats: int = 50) -> float:
    """The median time of a call in a CUDA graph, under sustained load."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls_a_graph):
            call()
    return sustained(graph.replay, warmup=repeats, repeats=repeats)["median"] * 1000 / calls_a_graph


def kernel_times(step: Callable[[], object]) -> dict[str, tuple[int, float]]:
    """The launches and total milliseconds of each kernel in one step, the costliest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return {
        event.key: (event.count, event.device_time_total / 1000)
        for event in events
        if event.device_time_total
    }


def fresh_process(caches: Path) -> ProcessPoolExecutor:
    """A process with compiler caches of its own. It imports its libraries now, and then waits for work."""
    folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
    folders["CUDA_CACHE_PATH"] = "driver"  # NVRTC uses it too
    caches = caches.with_name(caches.name.replace(" ", "_"))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, {variable: str(caches / name) for variable, name in folders.items()}):
        process.submit(int)
    return process


def photograph() -> torch.Tensor:
    """504 × 504, as a vision model takes it."""
    from skimage.data import astronaut

    image = torch.from_numpy(astronaut()[:504, :504]).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (image - mean) / deviation


def machine(*packages: str) -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return ", ".join(
        [device, *(f"{name} {metadata.version(name)}" for name in ("torch", "triton", *packages))]
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
