"""Measure the error at a model's output: of all its layers together, and of each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qinductor.inplace.decisions import decide
from qinductor.inplace.quantizer import Quantizer, layer_of
from qinductor.layouts import Layout
from qinductor.layouts.serialized import FLOATS
from qinductor.modules import calls
from qinductor.modules.blocks import blocks_of
from qinductor.modules.slots import Slot, plain_name, slots_of
from qinductor.ops import fused
from qinductor.options import Options
from qinductor.quality.simulation import Energy, Settings, Simulation

# Of the recorded calls, so many measure the whole error, and so many each layer's.
_FOR_WHOLE, _FOR_LAYERS = 8, 2
# So many layers each get a pass of the whole model, or else the layers of so many blocks.
_FEW_LAYERS, _WORST_BLOCKS = 48, 2


class Probe:
    """A noise is relative: the energy of the error over that of the float model's outputs."""

    def __init__(self, simulation: Simulation, recorded: Sequence[calls.Call], progress: tqdm) -> None:
        self._simulation, self._progress, self.model = simulation, progress, simulation.model
        self._calls, self._right = calls.spread(recorded, _FOR_WHOLE), dict[calls.Call, list[Tensor]]()
        self.kinds: dict[str, str] = {}  # of the layers that the calls use
        self.modulations: set[str] = set()
        for call in self._calls:
            with simulation.quantizing({}):
                self._right[call] = [x.cpu() for x in call()]
            self.kinds |= {name: kind for name, kind, _ in simulation.seen}
            self.modulations |= {*_on_vectors(simulation.seen)}
        if not any(self._right.values()):
            raise ValueError(
                "qinductor: the model returns no float tensor. If `run` does not call it, it must."
            )
        if not all(x.isfinite().any() for outputs in self._right.values() for x in outputs):
            raise ValueError("qinductor: the float model's own output is not finite")
        self.slots: dict[str, Slot] = {layer_of(name): slot for name, slot in slots_of(self.model).items()}

    def layouts(self, quantizer: Quantizer) -> dict[str, Layout]:
        """Of the float layers that the options would quantize and the calls use."""
        slots = slots_of(self.model)
        floats = {
            name: slot for name, slot in slots.items() if slot.dtype in FLOATS and not slot.is_quantized
        }
        values = dict.fromkeys(floats, torch.empty(0, device="meta"))
        chosen = decide("quantize_", quantizer, self.model, floats, values).layouts
        return {layer_of(name): layout for name, layout in chosen.items() if layer_of(name) in self.kinds}

    def noise(self, settings: Settings) -> float:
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
                noises[name] = noise * (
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
    ) -> tuple[float, dict[str, Energy]]:
        signal = noise = 0.0
        with self._simulation.quantizing(settings, gain) as energies:
            for call in chosen:
                for actual, right in zip(call(), self._right[call], strict=True):
                    right = right.to(actual.device, torch.float32)
                    known = right.isfinite()
                    signal += right.where(known, 0).norm().item() ** 2
                    noise += (actual - right).where(known, 0).norm().nan_to_num(
                        math.inf, math.inf
                    ).item() ** 2
                self._progress.total = max(self._progress.total, self._progress.n + 1)
                self._progress.update()
        sums = {name: Energy(*map(float, vars(energies[name]).values())) for name in settings}
        return noise / signal if signal else math.inf if noise else 0.0, sums

    def _expect(self, passes: int) -> None:
        self._progress.total = self._progress.n + passes


@contextmanager
def probing(model: nn.Module, run: Callable[[], Any], options: Options) -> Iterator[Probe]:
    recorded = calls.record(model, run)
    with (
        Simulation(model, options).attached() as simulation,
        tqdm(desc="qinductor: measuring", total=1, unit="pass", leave=False) as progress,
    ):
        yield Probe(simulation, recorded, progress)


def _on_vectors(seen: Sequence[tuple[str, str, torch.Size]]) -> Iterator[str]:
    """The layers that read a vector for each sample, before others read many tokens: modulation layers."""
    most = 0
    for name, shape in reversed([(name, shape) for name, kind, shape in seen if kind == "linear"]):
        rows = math.prod(shape[:-1])
        if (len(shape) < 3 or shape[-2] == 1) and rows <= fused.FEW_ROWS and 2 * rows < most:
            yield name
        most = max(most, rows)


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf
