"""``compare``: what quantizing does to a model's output, and which layers do it."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from qinductor import reporting
from qinductor.inplace.quantizer import Quantizer
from qinductor.layouts import Layout
from qinductor.options import Options
from qinductor.quality.probe import decibels, probing

_OPTIONS = ("scheme", "plan", "rotate", "activations", "skip", "min_features", "strict")
_ONLY_COMPILED = ("attention", "modulation")
_SHOWN = 20


@dataclass(frozen=True)
class LayerError:
    name: str
    kind: str
    scheme: str
    sqnr: float  # at the model's output, if this layer alone is quantized
    own_sqnr: float  # at its own output


@dataclass(frozen=True, repr=False)
class Comparison:
    """The SQNR at a model's output in dB, and its layers, worst first."""

    sqnr: float
    layers: list[LayerError]

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so None stands for no error, and -999 for an output that is not finite."""
        return json.loads(json.dumps(asdict(self)), parse_constant={"-Infinity": -999}.get)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the worst layers, which is also saved if there is a ``path``."""
        from matplotlib.figure import Figure

        shown, shares = self.layers[:_SHOWN], self._shares()[:_SHOWN]
        figure = Figure(figsize=(9, 1.2 + 0.25 * len(shown)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh([layer.name for layer in shown], [100 * share for share in shares])
        axes.bar_label(bars, [f"{layer.sqnr:.1f} dB" for layer in shown], padding=3)
        axes.set(
            title=f"{self.sqnr:.1f} dB at the model's output", xlabel="Share of the error, %", xmargin=0.15
        )
        axes.invert_yaxis()
        if path is not None:
            figure.savefig(path)
        return figure

    def _shares(self) -> list[float]:
        noises = [10 ** (-max(layer.sqnr, -999) / 10) for layer in self.layers]
        return [noise / (math.fsum(noises) or 1) for noise in noises]

    def __str__(self) -> str:
        rows = [
            (layer.name, layer.scheme, f"{layer.sqnr:.1f}", f"{layer.own_sqnr:.1f}", f"{share:.1%}")
            for layer, share in zip(self.layers[:_SHOWN], self._shares(), strict=False)
        ]
        title = (
            f"qinductor: {self.sqnr:.1f} dB at the model's output, with {len(self.layers)} layers quantized"
        )
        table = reporting.table(("layer", "scheme", "output, dB", "own, dB", "share"), rows)
        more = f"\nand {len(self.layers) - _SHOWN} more in `.layers`" * (len(self.layers) > _SHOWN)
        return f"{title}\n\n{table}{more}".rstrip()

    __repr__ = __str__


def compare(model: nn.Module, run: Callable[[], Any], **options: Any) -> Comparison:
    """The error that compiling with these options would give in the calls that ``run()`` makes of a model."""
    for key in options.keys() - {*_OPTIONS, *_ONLY_COMPILED}:
        raise ValueError(
            f"qinductor: compare has no option {key!r}. It has {', '.join(_OPTIONS + _ONLY_COMPILED)}."
        )
    quantizer = Quantizer.read({key: value for key, value in options.items() if key in _OPTIONS})
    chosen = Options.read(options, os.environ)
    with probing(model, run, chosen) as probe:
        settings: dict[str, Layout | str] = {
            name: layout
            for name, layout in probe.layouts(quantizer, compiled=True).items()
            if name not in probe.modulations or chosen.modulation or chosen.planned(name)
        }
        if chosen.attention != "exact":
            settings |= {name: chosen.attention for name, kind in probe.kinds.items() if kind == "attention"}
        own = {name: energy for name, energy in probe.own_noises(settings).items() if energy.signal}
        settings = {name: settings[name] for name in own}
        noise, gains = probe.noise(settings).mean, probe.gains(settings, own)
    layers = [
        LayerError(
            name,
            probe.kinds[name],
            setting if isinstance(setting, str) else setting.name,
            decibels(gains[name] * own[name].noise),
            decibels(own[name].noise / own[name].signal),
        )
        for name, setting in settings.items()
    ]
    return Comparison(decibels(noise), sorted(layers, key=lambda layer: layer.sqnr))
