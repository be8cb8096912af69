"""Give a weight its earlier codes back when writes cancel out, as fusing and unfusing a LoRA do.

Each write is rounded to new codes, and a later write starts from those. So undoing the first leaves the old
weight plus the noise of that rounding. The history recognises such a sum by sketches: a few random
projections of each row, which are linear and small.
"""

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.layouts.weight import QuantizedWeight, as_matrix

_PROJECTIONS = 32
# The first state is kept, and the latest ones. Each costs the size of the codes, in host memory.
_STATES = 3
# After so many writes, their float roundings would have added up to hide a real change.
_LIFETIME = 64
# Writes may scale the noise, as DoRA's do.
_LARGEST_GAIN = 16


class _State(NamedTuple):
    parts: bytes
    drift: bytes  # a `_Drift`
    age: int = 0


@dataclass(frozen=True)
class _Drift:
    """How far a weight may have come from an earlier state through rounding alone."""

    sketch: Tensor  # of that state
    noise: Tensor  # the sketch of all that quantizing has added since
    variance: Tensor  # for each row, the square of what rounding to floats may have added

    def distance(self, sketch: Tensor) -> Tensor:
        """For each row, the square of the difference that the noise does not explain."""
        difference = sketch - self.sketch
        gain = ((difference * self.noise).sum(1) / _squares(self.noise)).nan_to_num(0)
        return _squares(difference - gain.clamp(-_LARGEST_GAIN, _LARGEST_GAIN)[:, None] * self.noise)

    def explains(self, distance: Tensor) -> bool:
        """One row's estimate scatters far more than the sum of all."""
        return bool((distance <= 32 * self.variance).all() and distance.sum() <= 2 * self.variance.sum())


class History:
    def __init__(self, states: Iterable[tuple[bytes, bytes, int]] = ()) -> None:
        self._states = [_State(*state) for state in states]

    @property
    def states(self) -> list[tuple[Any, ...]]:
        """In built-in types, for a pickle."""
        return [tuple(state) for state in self._states]

    def after(
        self, stored: QuantizedWeight, values: Tensor, dtype: torch.dtype, *, rounded: bool
    ) -> tuple[QuantizedWeight, "History"]:
        """The weight and its history once a layer of ``dtype`` is given new values.

        They are ``rounded`` if they may have passed through that type, and not just their change.
        """
        stored.check_shape(values.shape)
        values = values.detach().to(stored.device)
        if torch.equal(values, stored.effective(dtype).to(values.dtype)):
            return stored, self
        old, new = _sketch(stored.effective(torch.float32), stored), _sketch(values, stored)
        size = _squares(new) + _squares(old)
        variance = (torch.finfo(dtype).eps / 4) ** 2 * (_squares(new - old) + rounded * size / 2)
        variance += 2.0**-42 * size

        states = [state for state in self._states if state.age < _LIFETIME]
        drifts = [_Drift(**_thawed(state.drift)) for state in states]
        drifts = [replace(drift, variance=drift.variance + variance) for drift in drifts]
        if (at := _undone(drifts, old, new)) is None:
            # Nearest rounding would lose a small change, and the same noise for other values would be a bias.
            result = stored.rewritten(values, seed=1 + zlib.crc32(_frozen(new)))
            if result is stored:
                return stored, self
            states.append(_State(_frozen({name: part.cpu() for name, part in stored.parts.items()}), b""))
            drifts.append(_Drift(old, torch.zeros_like(old), variance))
            if len(states) > _STATES:
                del states[1], drifts[1]
        else:
            with torch.inference_mode(False):
                result = replace(stored, parts=_thawed(states[at].parts)).to(stored.device)
            del states[at:], drifts[at:]

        noise = (_sketch(result.effective(torch.float32), stored) - new).nan_to_num(0, 0, 0) if states else 0
        return result, History(
            (state.parts, _frozen(vars(replace(drift, noise=drift.noise + noise))), state.age + 1)
            for state, drift in zip(states, drifts, strict=True)
        )


def _undone(drifts: list[_Drift], old: Tensor, new: Tensor) -> int | None:
    """Which state a write returns to. It must have come closer, or the changes since would be lost."""
    found = []
    for at, drift in enumerate(drifts):
        distance = drift.distance(new)
        if drift.explains(distance) and not distance.sum() > 0.8 * drift.distance(old).sum():
            found.append((distance.sum().item(), at))
    return min(found)[1] if found else None


def _sketch(values: Tensor, like: QuantizedWeight) -> Tensor:
    """``[rows, _PROJECTIONS]``, on the host. The rows keep their lengths, on average."""
    matrix = as_matrix(values, like.order, like.bank)
    uniform = torch.rand(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu") - 0.5
    # Unequal magnitudes, so that equal changes to two columns cannot cancel.
    factors = (uniform + 0.75 * uniform.sign()).to(matrix.device, torch.float32)
    products = F.pad(matrix.float() * factors, (0, -matrix.shape[1] % _PROJECTIONS))
    return products.unflatten(1, (-1, _PROJECTIONS)).sum(1).cpu().double()


def _squares(sketch: Tensor) -> Tensor:
    return sketch.square().sum(1)


def _frozen(tensors: Any) -> bytes:
    """As bytes, nothing that walks the model or the live tensors meets them."""
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getvalue()


def _thawed(frozen: bytes) -> Any:
    return torch.load(io.BytesIO(frozen), weights_only=True)
