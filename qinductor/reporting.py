"""What the compilations did, and the warnings for what they did not."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

_NOTHING_COMPILED = (
    "qinductor: nothing has been compiled. That happens at the first call of the compiled module itself. For "
    "a method such as `generate`, use `model.compile(backend=...)` in place of `torch.compile(model, ...)`; "
    "for a bare `nn.Sequential` or `nn.Linear`, the reverse."
)


class QinductorWarning(UserWarning):
    """Nothing was rewritten, or something takes a slower way than it could."""


class QinductorError(RuntimeError):
    """The device cannot do what was asked, or ``strict`` turned a warning into an error."""


class CheckpointError(QinductorError, ValueError):
    """A file cannot be read, or does not fit the model. Nothing has been changed."""


@dataclass(frozen=True)
class Layer:
    """One layer of one graph. It has a ``scheme``, or a ``reason`` for staying in float.

    A convolution's features are its channels. It has both if its stored weight is decoded for each call.
    """

    name: str
    in_features: int
    out_features: int
    scheme: str | None = None
    reason: str | None = None
    rotation: int = 1
    kernel: str | None = None
    graph: int = 0
    kind: str = "linear"  # or such as "conv 3x3"


@dataclass(frozen=True)
class Kernel:
    """One op of a rewritten graph, and the kernel and tile chosen for it."""

    op: str
    shape: str
    choice: str
    graph: int = 0


@dataclass
class Report:
    """The layers, fusions and kernels of every graph compiled since ``torch.compiler.reset()``."""

    layers: list[Layer] = field(default_factory=list)
    fusions: Counter[str] = field(default_factory=Counter)
    kernels: list[Kernel] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    skips: dict[str, bool] = field(default_factory=dict)  # whether each of the user's globs matched a layer
    graphs: int = 0
    quantizations: int = 0
    notes: list[str] = field(default_factory=list)  # on code that was not recognised, and ops that declined

    def to_dict(self) -> dict[str, Any]:
        """The same facts as plain values that ``json`` can write."""
        return {
            "layers": [asdict(layer) for layer in self.layers],
            "fusions": dict(self.fusions),
            "kernels": [asdict(kernel) for kernel in self.kernels],
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "skips": dict(self.skips),
            "graphs": self.graphs,
            "quantizations": self.quantizations,
        }

    def __str__(self) -> str:
        if not self.graphs:
            return _NOTHING_COMPILED
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)}"
        kernels = Counter((k.graph, k.op, k.shape, k.choice) for k in self.kernels)
        sections = [
            f"qinductor: {_counts(self.layers)}, in {graphs}",
            table(("graph", "layer", "in x out", "scheme", "kernel, or why not"), _layer_rows(self.layers)),
            table(("fusion", "count"), self.fusions.items()),
            table(("graph", "op", "output", "kernel", "calls"), [(*k, n) for k, n in kernels.items()]),
            "\n".join(
                f"note: {glob!r} in skip matched no layer" for glob, hit in self.skips.items() if not hit
            ),
            "\n".join(f"note: {note}" for note in self.notes),
            "\n".join(f"warning: {message}" for message in self.warnings),
        ]
        return "\n\n".join(section for section in sections if section)

    __repr__ = __str__


def _counts(layers: Sequence[Layer]) -> str:
    def count(some: Sequence[Layer], noun: str) -> str:
        return f"{sum(layer.scheme is not None for layer in some)} of {len(some)} {noun}"

    linears = [layer for layer in layers if layer.kind == "linear"]
    convolutions = [layer for layer in layers if layer.kind != "linear"]
    counts = [count(linears, "linear layers")] if linears or not convolutions else []
    counts += [count(convolutions, "convolutions")] if convolutions else []
    decoded = sum(bool(layer.scheme and layer.reason) for layer in convolutions)
    return f"{' and '.join(counts)} quantized" + f" ({decoded} decoded for each call)" * bool(decoded)


def _layer_rows(layers: Iterable[Layer]) -> list[tuple[Any, ...]]:
    """Rows of the layer table. Layers that differ only in their block's number share one."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for layer in layers:
        scheme = layer.scheme or "float"
        if layer.rotation > 1:
            scheme += f", rotated by {layer.rotation}"
        head, number, tail = _split_at_number(layer.name)
        size = f"{layer.in_features} x {layer.out_features}" + f", {layer.kind}" * (layer.kind != "linear")
        key = (layer.graph, head, tail, bool(number), size, scheme, layer.kernel or layer.reason)
        alike.setdefault(key, []).append(number)
    return [
        (graph, ".".join(filter(None, (head, _ranges(numbers) if numbered else "", tail))), *rest)
        for (graph, head, tail, numbered, *rest), numbers in alike.items()
    ]


def _split_at_number(name: str) -> tuple[str, str, str]:
    parts = name.split(".")
    at = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts))
    return ".".join(parts[:at]), "".join(parts[at : at + 1]), ".".join(parts[at + 1 :])


def _ranges(numbers: Sequence[str]) -> str:
    """``{0-2,5}`` for 0, 1, 2 and 5."""
    ordered = sorted({int(number) for number in numbers})
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(ordered) > 1 else text


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    if not cells:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    lines = [header, ["-" * width for width in widths], *cells]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


_current = Report()


def report() -> Report:
    """What the compilations since ``torch.compiler.reset()`` did. Prints as a table."""
    return copy.deepcopy(_current)


def current() -> Report:
    """The report that compilations add to."""
    return _current


def reset() -> None:
    global _current
    _current = Report()


def warn(message: str, *, strict: bool, advice: str = "") -> None:
    """Warn once for each message, however many graphs meet the same trouble; or raise, if ``strict``.

    Nor is there a warning after another that gave the same ``advice``, which is a part of the message.
    """
    if strict or not any((advice or message) in given for given in _current.warnings):
        if not strict:
            _current.warnings.append(message)
        warn_now(message, strict=strict)


def warn_now(message: str, *, strict: bool = False) -> None:
    """``warn``, for a call of the user's own rather than a compilation."""
    if strict:
        raise QinductorError(f"qinductor (strict): {message}")
    warnings.warn(f"qinductor: {message}", QinductorWarning, stacklevel=3)
