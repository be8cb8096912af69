"""Show versions, devices, the scheme that 'auto' picks, and what is missing."""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata

import torch

from qinductor import _torch, hardware
from qinductor.cli import trials
from qinductor.cuda.sm90 import gemm
from qinductor.options import Options

_SUPPORTED_TORCH = ((2, 11), (2, 16))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="check the kernels against their definitions, and time them"
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if the backend cannot run on this machine's best device, or a check fails."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for name, fact in _facts([*gpus, torch.device("cpu")]):
        print(f"{name:<12}{fact}")
    problems = list(_problems(has_gpu=bool(gpus)))
    print("\nNothing is missing." if not problems else "")
    for problem, _ in problems:
        print(problem)
    if any(blocks for _, blocks in problems):
        return 1
    if arguments.check and not gpus:
        print("There is no GPU, so the ops run by their definitions, and no kernel is checked.")
    devices = (gpus or [torch.device("cpu")]) if arguments.check else []
    return int(not all([*map(trials.run, devices)]))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _facts(devices: Sequence[torch.device]) -> Iterator[tuple[str, str]]:
    triton = hardware.triton_version()
    yield "qinductor", _version("qinductor")
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", torch.__version__
    yield "triton", "{}.{}".format(*triton) if triton else "not installed"
    yield "c++", _torch.cxx_compiler() or "not found"
    for device in devices:
        target = hardware.target_of(device)
        linear, conv = target.auto_scheme, target.resolve("auto", conv=True)
        picks = f"scheme 'auto' picks {linear!r}"
        picks += f", and {conv!r} for convolutions" if conv != linear else ""
        if not target.is_gpu:
            yield str(device), f"{picks}; for trying and testing, not for speed"
        else:
            card = f"{torch.cuda.get_device_name(device)} ({target.name})"
            limit = target.why_no_triton_gemm(torch.int8)
            yield str(device), f"{card}: {picks}" + (f"; {limit}" if limit else "")
            why = gemm.why_unavailable(target)
            yield "", f"the templates run without CUDA ops: {why}" if why else "the CUDA GEMM is available"
    for variable in sorted(name for name in os.environ if name.startswith(("QINDUCTOR_", "INT8_TRITON_"))):
        yield "set", f"{variable}={os.environ[variable]}"


def _problems(*, has_gpu: bool) -> Iterator[tuple[str, bool]]:
    """Each problem, and whether it stops the backend on the best device."""
    if not any(entry.name == "qinductor" for entry in metadata.entry_points(group="torch_dynamo_backends")):
        yield (
            "Missing: the backend's entry point. Install the package with pip, so that torch finds it.",
            True,
        )
    if hardware.triton_version() is None:
        yield (
            "Missing: Triton, which a GPU needs. `pip install triton` (on Windows, `triton-windows`).",
            has_gpu,
        )
    elif has_gpu and os.name != "nt" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        yield "Missing: a C compiler, which Triton needs. Install gcc or clang, or set CC.", True
    if _torch.cxx_compiler() is None:
        yield (
            "Missing: a C++ compiler, which Inductor needs on the CPU. Install g++, or set CXX.",
            not has_gpu,
        )
    oldest, newest = _SUPPORTED_TORCH
    if not oldest <= tuple(map(int, torch.__version__.split(".")[:2])) <= newest:
        yield (
            "Untested: this torch. The supported releases are {}.{} to {}.{}.".format(*oldest, *newest),
            False,
        )
    try:
        Options.read({}, os.environ)
    except ValueError as error:
        yield f"Invalid: {error}", True
