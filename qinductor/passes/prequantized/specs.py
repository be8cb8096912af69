"""Find the ``QuantSpec`` by which part of a graph makes codes: guess it from a few rows, check it on many."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qinductor.ops import codes, prims
from qinductor.ops.codes import QuantSpec
from qinductor.passes.analysis import nodes
from qinductor.passes.prequantized.probe import Cone

# Between these the scale of a sensible spec reaches 1. They are the bits of 1.0 and of 2.0**20.
_DIVISORS = range(0x3F800000, 0x49800000)
_LARGE = 2.0**40


class Fit(NamedTuple):
    spec: QuantSpec  # for a whole row: its `group` is left for the caller to set
    unrounded: QuantSpec  # as the trial rows see it, in float32


def fit(cone: Cone, node: Node) -> Fit | None:
    """The spec that gives a member's codes."""
    scale = _scale_of(cone, node)
    # Our specs hand a NaN on in the scale.
    if scale is None or any(nodes.name_of(member) == "nan_to_num" for member in cone.per_group):
        return None
    dtype = nodes.value(node).dtype
    for guess in _scale_specs(cone, *scale, dtype):
        if agree(_scales(cone, *scale, trial_rows()), scales_by(guess, trial_rows())):
            limited = _with_limits(cone, node, guess)
            specs = (replace(limited, ties=ties) for ties in (0, -1, 1))
            spec = next((spec for spec in specs if _same_codes(cone, node, spec)), None)
            return Fit(_with_rounding(cone, scale[0], spec), spec) if spec else None
    return None


@cache
def trial_rows() -> Tensor:
    """Groups of every size of value, of either sign or both, and last one of zeros."""
    generator = torch.Generator("cpu").manual_seed(0)
    like: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    rows = torch.randn(256, 64, **like)
    rows[:, ::2] *= (torch.rand(256, 32, **like) * -12).exp2()
    rows[0::8], rows[1::8] = rows[0::8].abs(), -rows[1::8].abs()
    rows *= (torch.rand(256, 1, **like) * 100 - 60).exp2()
    rows[-1] = 0
    return rows


def scales_by(spec: QuantSpec, rows: Tensor) -> Tensor:
    """The scales as floats, whichever way they are stored."""
    scales = codes.scales_for(rows.abs().amax(-1, keepdim=True), spec)[0]
    return scales if spec.mantissa else (scales.float() - 127).exp2()


def agree(theirs: Tensor, ours: Tensor) -> bool:
    """On the trial rows. For the group of zeros many specs give no finite number, and then any will do."""
    close = torch.isclose(theirs, ours, rtol=1e-5, atol=codes.SMALLEST_NORMAL)
    return bool(close[:-1].all() and (close[-1] | ~theirs[-1].isfinite()).all())


def _scale_of(cone: Cone, node: Node) -> tuple[Node, bool] | None:
    """What the values are multiplied or divided by on their way to the codes, and whether it divides."""
    values = (member for member in cone.ancestors(node) if member not in cone.per_group)
    uses = [(user, x) for user in values for x in cone.inputs(user) if x in cone.per_group]
    if len(uses) != 1 or nodes.name_of(uses[0][0]) not in ("mul", "div"):
        return None
    return uses[0][1], nodes.name_of(uses[0][0]) == "div"


def _scales(cone: Cone, factor: Node, divides: bool, rows: Tensor) -> Tensor:
    result = cone.run(rows)(factor).float()
    return result if divides else result.reciprocal()


def _scale_specs(cone: Cone, factor: Node, divides: bool, dtype: torch.dtype) -> Iterator[QuantSpec]:
    def scale_at(amax: float) -> float:
        return _scales(cone, factor, divides, _row(amax, 0)).item()

    large, tiny, zero = (scale_at(amax) for amax in (_LARGE, codes.SMALLEST_NORMAL, 0))
    if not 0 < large < _LARGE:
        return
    tiny = tiny if tiny >= codes.SMALLEST_NORMAL else 0.0
    if scale_at(_LARGE * 1.01) == large:
        at = bisect.bisect_left(_DIVISORS, True, key=lambda bits: scale_at(codes.from_bits(bits)) >= 1)
        spec = QuantSpec.filling(dtype, divisor=codes.from_bits(_DIVISORS.start + at), floor=tiny, mantissa=0)
    else:
        spec = QuantSpec.filling(dtype, divisor=float(f"{_LARGE / large:.6g}"), floor=tiny)
        yield replace(spec, offset=tiny)
    yield replace(spec, amax_of_zeros=zero * spec.divisor if zero > 2 * tiny + codes.SMALLEST_NORMAL else 0.0)


def _row(*values: float) -> Tensor:
    return torch.tensor([values], dtype=torch.float32, device="cpu")


def _reach(spec: QuantSpec) -> float:
    """The greatest magnitude in a group whose scale is 1, short of where a logarithm would round up."""
    return spec.divisor if spec.mantissa else 1.9999 * spec.divisor


def _with_limits(cone: Cone, node: Node, spec: QuantSpec) -> QuantSpec:
    """The codes that a group's extremes get, if a clamp keeps them short of where they would round to."""
    dtype = nodes.value(node).dtype
    if dtype == codes.FP4:
        return spec
    low, high = cone.run(_row(-_reach(spec), _reach(spec)))(node)[0].float().tolist()
    return replace(spec, low=low, high=high) if low < high else spec


def _same_codes(cone: Cone, node: Node, spec: QuantSpec) -> bool:
    dtype = nodes.value(node).dtype
    trials = [(trial_rows()[:-1], 0.999)]  # dividing and multiplying by the reciprocal may differ in a tie
    if dtype == codes.FP4:
        midpoints = [m * sign for m in codes.E2M1_MIDPOINTS for sign in (1, -1) if m <= _reach(spec)]
        trials.append((_row(_reach(spec), 0, *midpoints), 1.0))
    comparable: Callable[[Tensor], Tensor] = _without_negative_zeros if dtype == codes.FP4 else Tensor.float
    return all(
        (comparable(cone.run(rows)(node)) == comparable(codes.quantize(rows, dtype, spec)[0])).float().mean()
        >= share
        for rows, share in trials
    )


def _without_negative_zeros(pairs: Tensor) -> Tensor:
    nibbles = torch.stack([pairs & 15, pairs >> 4])
    return nibbles.masked_fill(nibbles == 8, 0)


def _with_rounding(cone: Cone, factor: Node, spec: QuantSpec) -> QuantSpec:
    """The scale is rounded to 16 bits if the graph holds it so, and its floor if that is applied by then."""
    if not spec.mantissa:
        return spec
    on_large, on_zeros = cone.run(_row(_LARGE, 0)), cone.run(_row(0, 0))
    mantissa, floor = spec.mantissa, spec.floor
    for member in cone.ancestors(factor):
        is_float = member in cone.per_group and nodes.is_float(member)
        if is_float and math.isclose(on_large(member).item() * spec.divisor, _LARGE, rel_tol=1e-5):
            dtype = nodes.value(member).dtype
            mantissa = min(mantissa, prims.MANTISSAS[dtype])
            floor = _row(floor).to(dtype).item() if on_zeros(member).item() else floor
    return replace(spec, mantissa=mantissa, floor=floor)
