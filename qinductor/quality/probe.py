"""Measure the error at a model's output: of all its layers together, and of each."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qinductor.inplace.decisions import decide
from qinductor.inplace.quantizer import Quantizer, layer_of
from qinductor.layouts import Layout
from qinductor.layouts.serialized import FLOATS
from qinductor.modules import calls, precision
from qinductor.modules.blocks import blocks_of
from qinductor.modules.slots import Slot, plain_name, slots_of
from qinductor.ops import fused
from qinductor.options import Options
from qinductor.quality.simulation import Energy, Settings, Simulation
from qinductor.reporting import warn_now

# Of the recorded calls, so many measure the whole error, and so many each layer's.
_FOR_WHOLE, _FOR_LAYERS = 8, 2
# So many layers each get a pass of the whole model, or else the layers of so many blocks.
_FEW_LAYERS, _WORST_BLOCKS = 48, 2
# The noise between two runs of the float model that the order of a GPU's sums cannot explain.
_UNSTEADY = 10 ** (-25 / 10)
# An output is cut into so many samples of its error.
_SAMPLES = 16


class Noise(NamedTuple):
    """The energy of the error over that of the float model's outputs."""

    mean: float
    bound: float  # two standard errors more, which other inputs of the same kind should stay within

    @classmethod
    def of(cls, samples: Tensor) -> "Noise":
        (signals, noises), (signal, noise) = samples, samples.sum(1).tolist()
        mean = noise / signal if signal else math.inf if noise else 0.0
        if not 0 < mean < math.inf:
            return cls(mean, mean)
        return cls(mean, mean + 2 * (noises - mean * signals).norm().item() / signal)


class Probe:
    def __init__(self, simulation: Simulation, recorded: Sequence[calls.Call], progress: tqdm) -> None:
        self._simulation, self._progress, self.model = simulation, progress, simulation.model
        self._calls, self._right = calls.spread(recorded, _FOR_WHOLE), dict[calls.Call, list[Tensor]]()
        self.kinds: dict[str, str] = {}  # of the layers that the calls use
        self.modulations: set[str] = set()
        for call in self._calls:
            with simulation.quantizing({}):
                self._right[call] = [x.cpu() for x in call()]
            self.kinds |= {name: kind for name, kind, _ in simulation.seen}
            self.modulations |= {*_on_vectors(simulation.seen, self._right[call])}
        if not any(self._right.values()):
            raise ValueError(
                "qinductor: the model returns no float tensor. If `run` does not call it, it must."
            )
        if not all(x.isfinite().any() for outputs in self._right.values() for x in outputs):
            raise ValueError("qinductor: the float model's own output is not finite")
        if self._measure(self._calls[:1], {})[0].mean > _UNSTEADY:
            raise ValueError(
                "qinductor: the float model gives other results when the same call is repeated. It must keep "
                "no state between calls, and `run` must make its own `torch.Generator`, if it needs one."
            )
        self.slots: dict[str, Slot] = {layer_of(name): slot for name, slot in slots_of(self.model).items()}
        if stored := sum(slot.is_quantized for slot in self.slots.values()):
            warn_now(
                f"{stored} layers are quantized already, and their error is left out. Use the float model",
                strict=simulation.options.strict,
            )

    def expect_many_tokens(self) -> None:
        """Few tokens stay in float. From now on, they stand for a longer input, which is quantized."""
        self._simulation.unrounded = self.modulations

    def layouts(self, quantizer: Quantizer, *, compiled: bool = False) -> dict[str, Layout]:
        """Of the float layers that the options would quantize and the calls use."""
        floats = {
            name: replace(slot, device=self._simulation.device or slot.device)  # it may be offloaded
            for name, slot in slots_of(self.model).items()
            if slot.dtype in FLOATS and not slot.is_quantized
        }
        values = dict.fromkeys(floats, torch.empty(0, device="meta"))
        kept = precision.widened(self.model) if compiled else None
        chosen = decide("quantize_", quantizer, self.model, floats, values, kept=kept).layouts
        return {layer_of(name): layout for name, layout in chosen.items() if layer_of(name) in self.kinds}

    def noise(self, settings: Settings) -> Noise:
        self._expect(len(self._calls))
        return self._measure(self._calls, settings)[0]

    def own_noises(self, settings: Settings) -> dict[str, Energy]:
        """What each layer does to its own output, given the float model's inputs."""
        return self._measure(calls.spread(self._calls, _FOR_LAYERS), settings, gain=0)[1]

    def gains(self, settings: Settings, own: Mapping[str, Energy]) -> dict[str, float]:
        """The noise at the output for each unit of a layer's own energy of noise.

        A pass for each layer would take too long in a large model. So a block's layers have one together,
        and share its noise as they do that at the block's own output.
        """
        chosen, blocks = calls.spread(self._calls, _FOR_LAYERS), self._by_block(settings)
        alone = settings.keys() - {name for names in blocks.values() for name in names}
        shares, noises, added = (
            self._in_blocks(chosen, blocks, settings),
            dict[str, float](),
            dict[str, float](),
        )
        widest = max(map(len, blocks.values()), default=0)
        self._expect(len(chosen) * (len(blocks) + len(alone) + _WORST_BLOCKS * widest))

        def measure(names: Sequence[str]) -> None:
            noise, energies = self._measure(chosen, {name: settings[name] for name in names}, gain=None)
            total = sum(shares[name] for name in names)
            for name in names:
                noises[name] = noise.mean * (
                    shares[name] / total if 0 < total < math.inf and names[1:] else 1 / len(names)
                )
                added[name] = energies[name].added

        def gain(name: str) -> float:
            return noises[name] / added[name] if added[name] else 0.0

        for names in [*blocks.values(), *([name] for name in settings if name in alone)]:
            measure(names)
        by_noise = sorted(
            blocks.values(), key=lambda names: -sum(gain(name) * own[name].noise for name in names)
        )
        for name in (name for names in by_noise[:_WORST_BLOCKS] for name in names):
            measure([name])
        return {name: gain(name) for name in settings}

    def _by_block(self, settings: Settings) -> dict[nn.Module, list[str]]:
        names = {module: plain_name(name) for name, module in self.model.named_modules()}
        blocks = [
            block
            for block in blocks_of(self.model)
            if block is not self.model and len(settings) > _FEW_LAYERS
        ]
        found = {
            block: [name for name in settings if name.startswith(f"{names[block]}.")] for block in blocks
        }
        return {block: own for block, own in found.items() if own}

    def _in_blocks(
        self, chosen: Sequence[calls.Call], blocks: Mapping[nn.Module, list[str]], settings: Settings
    ) -> Any:
        """Each layer's noise at its block's output. All tokens count alike, as after the next norm."""
        shares: Any = Counter()
        is_inside = False

        def try_each(block: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal is_inside
            if is_inside:
                return
            is_inside, call = True, calls.Call(block, args, kwargs)
            right = call()
            for name in blocks[block]:
                with self._simulation.quantizing({name: settings[name]}, gain=None):
                    outputs = call()
                for actual, expected in zip(outputs, right, strict=True):
                    noise, signal = (
                        x.square().sum(-1) for x in (actual.float() - expected, expected.float())
                    )
                    shares[name] += (noise / signal).where(signal > 0, 0).nan_to_num(math.inf).mean().item()
            is_inside = False
            self._progress.update()

        self._expect(len(chosen) * len(blocks))
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(try_each, with_kwargs=True, prepend=True))
            for call in chosen if blocks else ():
                call()
        return shares

    def _measure(
        self, chosen: Sequence[calls.Call], settings: Settings, gain: float | None = 1.0
    ) -> tuple[Noise, dict[str, Energy]]:
        samples = defaultdict[Any, list[Tensor]](list)
        with self._simulation.quantizing(settings, gain) as energies:
            for call in chosen:
                samples[call.function] += map(_energies, call(), self._right[call])
                self._progress.total = max(self._progress.total, self._progress.n + 1)
                self._progress.update()
        noises = [Noise.of(torch.cat(own, 1)) for own in samples.values() if own]
        sums = {name: Energy(*map(float, vars(energies[name]).values())) for name in settings}
        return Noise(*map(math.fsum, zip(*noises, strict=True))), sums

    def _expect(self, passes: int) -> None:
        self._progress.total = self._progress.n + passes


@contextmanager
def probing(model: nn.Module, run: Callable[[], Any], options: Options) -> Iterator[Probe]:
    with calls.statistics_kept(model):
        recorded = calls.record(model, run)
        with (
            Simulation(model, options).attached() as simulation,
            tqdm(desc="qinductor: measuring", total=1, unit="pass", leave=False) as progress,
        ):
            yield Probe(simulation, recorded, progress)


def _energies(actual: Tensor, right: Tensor) -> Tensor:
    """Of the signal and of the error, for each sample."""
    right = right.to(actual.device, torch.float32)
    pair = (x.where(right.isfinite(), 0).flatten().chunk(_SAMPLES) for x in (right, actual - right))
    norms = torch.stack([torch.stack([part.norm() for part in parts]) for parts in pair])
    return norms.cpu().double().nan_to_num(math.inf, math.inf) ** 2


def _on_vectors(seen: Sequence[tuple[str, str, torch.Size]], outputs: Sequence[Tensor]) -> Iterator[str]:
    """The layers that read a vector for each sample, before others read many tokens: modulation layers."""
    most, returned = 0, max((math.prod(x.shape[:-1]) for x in outputs), default=0)
    for name, shape in reversed([(name, shape) for name, kind, shape in seen if kind == "linear"]):
        rows = math.prod(shape[:-1])
        if (len(shape) < 3 or shape[-2] == 1) and rows <= fused.FEW_ROWS and 2 * rows < min(most, returned):
            yield name
        most = max(most, rows)


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf
