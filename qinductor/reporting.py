"""What the compilations, ``quantize_`` and ``load_`` did, and the warnings for what they did not."""

import copy
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from types import SimpleNamespace
from typing import Any

_NOTHING_COMPILED = (
    "qinductor: nothing has been compiled. That happens at the first call of the compiled module itself. For "
    "a method such as `generate`, use `model.compile(backend=...)` in place of `torch.compile(model, ...)`; "
    "for a bare `nn.Sequential` or `nn.Linear`, the reverse."
)
MOST_BYTES_ADVICE = "`print(qinductor.report())` lists them, and naming them in `skip` ends this warning."


class QinductorWarning(UserWarning):
    """Nothing was rewritten, or something takes a slower way than it could."""


class QinductorError(RuntimeError):
    """The device cannot do what was asked, or ``strict`` turned a warning into an error."""


class CheckpointError(QinductorError, ValueError):
    """A file cannot be read, or does not fit the model. Its message says if the model has changed."""


class Intended(str):
    """A reason for staying in float that draws no warning: the user's choice, or a documented default."""


@dataclass(frozen=True)
class Layer:
    """One layer of one graph, or of one call of ``quantize_`` or ``load_``.

    It has a ``scheme``, or a ``reason`` for staying in float.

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
    kind: str = "linear"  # or such as "conv 3x3", or "bank of 8" for matrices that share one tensor
    nbytes: int = 0  # of the weight in float
    taps: tuple[int, ...] = ()  # the size of a convolution's kernel
    call: str | None = None  # "quantize_" or "load_"; the row is then of no graph, and `graph` is -1


@dataclass(frozen=True)
class Kernel:
    """One op of a rewritten graph, and the kernel and tile chosen for it."""

    op: str
    shape: str
    choice: str
    graph: int = 0
    inlined: bool = False  # whether the op runs by its PyTorch definition, and on no kernel of ours


@dataclass
class Report:
    """The layers, fusions and kernels of every graph compiled since ``torch.compiler.reset()``.

    ``stored`` has the rows of ``quantize_`` and ``load_``. Until there is a graph, ``layers`` has them too.
    """

    layers: list[Layer] = field(default_factory=list)
    fusions: Counter[str] = field(default_factory=Counter)
    kernels: list[Kernel] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    skips: dict[str, bool] = field(default_factory=dict)  # whether each of the user's globs matched a layer
    graphs: int = 0
    quantizations: int = 0
    notes: list[str] = field(default_factory=list)  # on code that was not recognised, and ops that declined
    stored: list[Layer] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The same facts as plain values that ``json`` can write."""
        return json.loads(json.dumps(self, default=vars))

    def __str__(self) -> str:
        sections = [
            *self._stored_sections(),
            *(self._compiled_sections() if self.graphs else [_NOTHING_COMPILED]),
            "\n".join(
                f"note: {glob!r} in skip matched no layer" for glob, hit in self.skips.items() if not hit
            ),
            "\n".join(f"note: {note}" for note in self.notes),
            "\n".join(f"warning: {message}" for message in self.warnings),
        ]
        return "\n\n".join(section for section in sections if section)

    def _stored_sections(self) -> Iterator[str]:
        for call, rows in groupby(self.stored, lambda layer: layer.call):
            layers = list(rows)
            yield f"qinductor: {_counts(layers)} by {call}{_share(layers)}"
            yield table(("layer", "in x out", "scheme", "why not"), (row[1:] for row in _layer_rows(layers)))

    def _compiled_sections(self) -> Iterator[str]:
        kernels = Counter((k.graph, k.op, k.shape, k.choice) for k in self.kernels)
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)}"
        yield f"qinductor: {_counts(self.layers)}, in {graphs}{_share(self.layers)}"
        yield table(("graph", "layer", "in x out", "scheme", "kernel, or why not"), _layer_rows(self.layers))
        yield table(("fusion", "count"), self.fusions.items())
        yield table(("graph", "op", "output", "kernel", "calls"), [(*k, n) for k, n in kernels.items()])

    __repr__ = __str__


def _counts(layers: Sequence[Layer]) -> str:
    def count(some: Sequence[Layer], noun: str) -> str:
        return f"{sum(layer.scheme is not None for layer in some)} of {len(some)} {noun}"

    linears = [layer for layer in layers if layer.kind == "linear"]
    convolutions = [layer for layer in layers if layer.taps]
    others = [layer for layer in layers if layer.kind != "linear" and not layer.taps]
    counts = [count(linears, "linear layers")] if linears or not layers else []
    counts += [count(convolutions, "convolutions")] if convolutions else []
    counts += [count(others, "other weights")] if others else []
    decoded = sum(bool(layer.scheme and layer.reason and not layer.call) for layer in layers)
    return f"{' and '.join(counts)} quantized" + f" ({decoded} decoded for each call)" * bool(decoded)


def _bytes(layers: Iterable[Layer]) -> int:
    """A layer that is called twice has two rows, and counts once in each graph."""
    return sum(nbytes for *_, nbytes in {(layer.graph, layer.name, layer.nbytes) for layer in layers})


def _share(layers: Sequence[Layer]) -> str:
    left = _bytes(layer for layer in layers if not layer.scheme)
    return f"; {left / _bytes(layers):.1%} of the weights' bytes stay in float" if left else ""


def most_bytes_left(layers: Sequence[Layer]) -> str | None:
    """The warning, if most of these weights' bytes stay in float although nobody meant them to."""
    left = [layer for layer in layers if not layer.scheme and not isinstance(layer.reason, Intended)]
    if 2 * _bytes(left) <= _bytes(layers):
        return None
    largest = max(left, key=lambda layer: layer.nbytes)
    return (
        f"{_bytes(left) / _bytes(layers):.1%} of the weights' bytes stay in float, such as {largest.name} "
        f"({largest.reason}). {MOST_BYTES_ADVICE}"
    )


def _layer_rows(layers: Iterable[Layer]) -> list[tuple[Any, ...]]:
    """Rows of the layer table. Layers that differ only in their block's number share one."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for layer in layers:
        scheme = layer.scheme or "float"
        if layer.rotation > 1:
            scheme += f", rotated by {layer.rotation}"
        head, number, tail = _split_at_number(layer.name)
        size = f"{layer.in_features} x {layer.out_features}" + f", {layer.kind}" * (layer.kind != "linear")
        key = (layer.graph, head, tail, bool(number), size, scheme, layer.kernel or layer.reason or "")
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
    """What was compiled, quantized and loaded since ``torch.compiler.reset()``. Prints as a table."""
    result = copy.deepcopy(_current)
    return result if result.graphs else replace(result, layers=list(result.stored))


def current() -> Report:
    """The report that compilations add to."""
    return _current


def reset() -> None:
    global _current
    _current = Report()


_resetter = SimpleNamespace(reset=reset)


def record_stored(call: str, layers: Sequence[Layer], *, strict: bool) -> None:
    """Add the rows of one ``call`` of ``quantize_`` or ``load_``, before that changes the model.

    Warns if most bytes stay in float for reasons that are not ``Intended``. Under ``strict`` it raises
    instead, and records nothing.
    """
    from qinductor import _torch  # it imports Inductor and Triton, which `import qinductor` must not

    _torch.call_on_reset(_resetter)
    if message := most_bytes_left(layers):
        warn_now(message, strict=strict)
        if message not in _current.warnings:
            _current.warnings.append(message)
    _current.stored += [replace(layer, call=call, graph=-1) for layer in layers]


def note(message: str) -> None:
    if message not in _current.notes:
        _current.notes.append(message)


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
