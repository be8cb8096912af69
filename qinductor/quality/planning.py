"""``plan``: a scheme for each layer, to meet a budget of error or of size."""

import bisect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from qinductor.inplace.quantizer import Quantizer
from qinductor.layouts import Layout
from qinductor.layouts.weight import matrix_shape
from qinductor.plans import FLOAT, PEFT, Plan
from qinductor.quality.probe import Noise, Probe, decibels, probing
from qinductor.reporting import QinductorWarning

_OPTIONS = ("rotate", "activations", "skip", "min_features")
# The most accurate at each size, of those that ComfyUI reads.
SCHEMES = ("asym_w4a8_int8", "w6a8_int8", "auto")
# A plan that is this many dB within its budget is good enough, and the search gives up after so many.
_NEAR, _TRIES = 0.25, 8


class _Choice(NamedTuple):
    bits: float  # of the whole weight
    noise: float  # that it is expected to add to the model's output
    layout: Layout | None


_Upgrade = tuple[str, _Choice, _Choice]


def plan(
    model: nn.Module,
    run: Callable[[], Any],
    *,
    sqnr: float | None = None,
    bits: float | None = None,
    schemes: Sequence[str] = SCHEMES,
    **options: Any,
) -> Plan:
    """The smallest plan that keeps ``sqnr`` dB at the output, or the most accurate of ``bits`` a weight."""
    budget = bits if sqnr is None else sqnr
    if (sqnr is None) == (bits is None) or not isinstance(budget, Real) or not math.isfinite(budget):
        raise ValueError("qinductor: plan needs one number: `sqnr` in dB, or `bits` a weight")
    for key in options.keys() - _OPTIONS:
        raise ValueError(f"qinductor: plan has no option {key!r}. It has schemes, {', '.join(_OPTIONS)}.")
    schemes = [schemes] if isinstance(schemes, str) else [scheme for scheme in schemes if scheme != FLOAT]
    if not schemes:
        raise ValueError("qinductor: plan needs at least one of `schemes`")
    quantizers = [Quantizer.read({"min_features": 0, **options, "scheme": scheme}) for scheme in schemes]
    with probing(model, run, quantizers[0].options) as probe:
        probe.expect_many_tokens()
        ladders = _ladders(probe, quantizers)
        weights = sum(math.prod(probe.slots[name].shape) for name in ladders)
        least = {name: ladder[0] for name, ladder in ladders.items()}
        steps = [(name, *step) for name, ladder in ladders.items() for step in pairwise(ladder)]
        steps.sort(key=lambda step: -_worth(*step[1:]))
        if sqnr is not None:
            chosen, noise = _meet_error(probe, least, steps, sqnr)
        else:
            chosen = _meet_size(least, steps, float(budget) * weights, weights)
            noise = _noise_of(probe, chosen).mean
    layers = {name: FLOAT for name, kind in probe.kinds.items() if kind != "attention" and "lora" not in name}
    layers |= {name: choice.layout.name for name, choice in chosen.items() if choice.layout}
    return Plan(
        {name.removeprefix(PEFT).removesuffix(".base_layer"): scheme for name, scheme in layers.items()},
        round(decibels(noise), 2) if 0 < noise < math.inf else None,
        sum(choice.bits for choice in chosen.values()) / weights,
    )


def _ladders(probe: Probe, quantizers: Sequence[Quantizer]) -> dict[str, list[_Choice]]:
    """For each layer, the choices that are worth their size, from the smallest to float."""
    found = [probe.layouts(quantizers[-1])]
    with warnings.catch_warnings():  # of a glob that matches nothing, say, the first has warned
        warnings.simplefilter("ignore", QinductorWarning)
        found[:0] = map(probe.layouts, quantizers[:-1])
    noises = [*map(probe.own_noises, found)]
    coarsest = {name: layout for layouts in reversed(found) for name, layout in layouts.items()}
    if not coarsest:
        raise ValueError("qinductor: `run` uses no float linear layer that the options let a plan quantize")
    gains = probe.gains(coarsest, {name: energy for own in reversed(noises) for name, energy in own.items()})
    ladders = {}
    for name in coarsest:
        slot = probe.slots[name]
        shape = matrix_shape(slot.shape, quantizers[0].order_of(slot) or (), bool(slot.bank_order))
        choices = [_Choice(8 * math.prod(shape) * slot.dtype.itemsize, 0, None)]
        for layouts, own in zip(found, noises, strict=True):
            if name in layouts:
                size = layouts[name].nbytes(*shape)
                choices.append(_Choice(8 * size, gains[name] * own[name].noise, layouts[name]))
        ladders[name] = _lower_hull(choices)
    return ladders


def _worth(before: _Choice, after: _Choice) -> float:
    return (before.noise - after.noise) / (after.bits - before.bits)


def _lower_hull(choices: Sequence[_Choice]) -> list[_Choice]:
    """Each step up then buys less than the one before."""
    hull: list[_Choice] = []
    for choice in sorted(choices, key=lambda choice: choice[:2]):
        if hull and choice.bits == hull[-1].bits:
            continue
        while len(hull) > 1 and not _worth(*hull[-2:]) >= _worth(hull[-1], choice):
            hull.pop()
        hull.append(choice)
    return hull


def _meet_size(
    least: Mapping[str, _Choice], steps: Sequence[_Upgrade], bits: float, weights: int
) -> dict[str, _Choice]:
    chosen, left = dict(least), bits - sum(choice.bits for choice in least.values())
    if left < 0:
        fewest = math.ceil((bits - left) / weights * 100) / 100
        raise ValueError(
            f"qinductor: no plan is that small. With its scales, the smallest has {fewest} bits a weight."
        )
    for name, before, after in steps:
        if chosen[name] is before and after.bits - before.bits <= left:
            chosen[name], left = after, left - (after.bits - before.bits)
    return chosen


def _meet_error(
    probe: Probe, least: Mapping[str, _Choice], steps: Sequence[_Upgrade], sqnr: float
) -> tuple[dict[str, _Choice], float]:
    """Errors do not quite add up. So the expected ones only guide a search, which measures each plan."""

    def after(count: int) -> dict[str, _Choice]:
        return {**least, **{name: choice for name, _, choice in steps[:count]}}

    # By the number of steps that are not taken.
    expected = [0.0, *accumulate(before.noise - choice.noise for _, before, choice in reversed(steps))]
    allowed, ratio = 10 ** (-sqnr / 10), 1.0
    fails, meets, noise = -1, len(steps), Noise(0, 0)
    for _ in range(_TRIES):
        if meets - fails == 1 or decibels(noise.bound) < sqnr + _NEAR:
            break
        aim = allowed * 10 ** (-_NEAR / 20) / ratio
        count = min(max(len(steps) + 1 - bisect.bisect(expected, aim), fails + 1), meets - 1)
        measured = _noise_of(probe, after(count))
        fails, meets, noise = (fails, count, measured) if measured.bound <= allowed else (count, meets, noise)
        if 0 < measured.bound < math.inf and 0 < expected[len(steps) - count] < math.inf:
            ratio = measured.bound / expected[len(steps) - count]
    return after(meets), noise.mean


def _noise_of(probe: Probe, chosen: Mapping[str, _Choice]) -> Noise:
    return probe.noise({name: choice.layout for name, choice in chosen.items() if choice.layout})
