"""Quantize a checkpoint into a new file, without holding it in memory."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qinductor import layouts
from qinductor.checkpoints import folders
from qinductor.checkpoints.convert import convert
from qinductor.cli.inspect import size
from qinductor.inplace.quantizer import Quantizer
from qinductor.reporting import QinductorWarning

_OPTIONS = (
    "scheme",
    "plan",
    "rotate",
    "activations",
    "skip",
    "min_features",
    "stochastic_rounding",
    "strict",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a safetensors or GGUF file, or a folder of them")
    parser.add_argument("target", metavar="OUT", help="the file to write")
    parser.add_argument("--scheme", choices=layouts.names(), metavar="SCHEME", help="one of %(choices)s")
    parser.add_argument("--plan", metavar="FILE", help="a scheme for each layer, as `qinductor.plan` gives")
    parser.add_argument(
        "--skip", action="append", metavar="GLOB", help="layers to leave as they are; may be repeated"
    )
    parser.add_argument(
        "--min-features", type=int, metavar="N", help="leave narrower layers as they are (default: 1024)"
    )
    parser.add_argument(
        "--rotate", action=argparse.BooleanOptionalAction, help="rotate INT8 weights (default: yes)"
    )
    parser.add_argument(
        "--activations", choices=("dynamic", "float"), help="float marks the layers as weight-only"
    )
    parser.add_argument(
        "--stochastic-rounding", type=int, metavar="SEED", help="round at random, without bias"
    )
    parser.add_argument("--strict", action="store_true", default=None, help="fail if an option has no effect")
    parser.add_argument(
        "--device", default="cpu", choices=("cpu", "cuda"), help="where to compute (default: cpu)"
    )


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if not options.keys() & {"scheme", "plan"}:
        raise ValueError("convert needs --scheme or --plan")
    if "skip" in options:
        options["skip"] = ",".join(options["skip"])
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("there is no CUDA device")
    quantizer, device = Quantizer.read(options), torch.device(arguments.device)
    with warnings.catch_warnings(), _unwinding_on_termination():
        warnings.simplefilter("always", QinductorWarning)
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        quantized, reasons = convert(arguments.source, arguments.target, quantizer, device, _Progress())
    schemes = "the plan's schemes" if arguments.plan else arguments.scheme
    written = size(folders.located(arguments.target).stat().st_size)
    print(f"{arguments.target}: {quantized} layers in {schemes}, {written}")
    for reason, count in reasons.most_common():
        print(f"{count} left as they were: {reason}")
    return 0


class _Progress:
    """One line that changes on a terminal, and a line for each tenth in a log."""

    def __init__(self) -> None:
        self._shown = -1

    def __call__(self, fraction: float) -> None:
        live = sys.stderr.isatty()
        percent = int(fraction * 100) if live else int(fraction * 10) * 10
        if percent > self._shown:
            end = "\r" if live and percent < 100 else "\n"
            print(f"converting: {percent}%", end=end, file=sys.stderr, flush=True)
            self._shown = percent


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, and the partial file would stay."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
