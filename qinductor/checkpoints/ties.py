"""Which of a model's slots get one value. A file may have a tied tensor under one name or under each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from qinductor import reporting
from qinductor.checkpoints.matching import Match
from qinductor.layouts.weight import QuantizedWeight, Value, as_matrix
from qinductor.modules.slots import by_tie

# Stochastic rounding errs about 1.5 times as much as the nearest, and other tools' scales may be coarser.
_ROUNDING_MARGIN = 2.5


@dataclass
class Tie:
    first: str  # the name whose value in the file they all get
    names: list[str] = field(default_factory=list)
    is_split_off: bool = False  # whether they share their memory with slots that get another value


def resolve(match: Match, in_file: Mapping[str, Value], *, strict: bool) -> list[Tie]:
    """Tied slots stay tied, unless the file has different values for them. A float value goes first."""
    read = partial(match.read, device="cpu")
    ties = []
    for tied in by_tie(match.slots):
        given = [name for name in tied if name in in_file]
        given.sort(key=lambda name: isinstance(in_file[name], QuantizedWeight))
        own = [Tie(name, [name]) for name in given[:1]]
        places = {(tied[name].module, tied[name].attribute): own[0] for name in given[:1]}
        for name in [*given[1:], *(name for name in tied if given and name not in in_file)]:
            place = tied[name].module, tied[name].attribute
            options = [places[place]] if place in places else own
            tie = next(
                (tie for tie in options if name not in in_file or _agree(read(tie.first), read(name))), None
            )
            if tie is None:
                message = f"the file has different values for {options[0].first} and {name}, which"
                if place in places:
                    raise reporting.CheckpointError(f"qinductor: {message} are one layer of the model")
                reporting.warn_now(f"{message} the model ties. They are no longer tied.", strict=strict)
                own.append(tie := Tie(name, is_split_off=True))
            tie.names.append(name)
            places[place] = tie
        ties += own
    return ties


def _agree(first: Value, other: Value) -> bool:
    if isinstance(first, QuantizedWeight):
        return (
            isinstance(other, QuantizedWeight)
            and first.text == other.text
            and all(_agree(part, other.parts[name]) for name, part in first.parts.items())
        )
    if isinstance(other, QuantizedWeight):
        return _is_rounded_from(first, other)
    if first.dtype != other.dtype:
        return torch.equal(first.double(), other.double())
    return torch.equal(*(x.contiguous().flatten().view(torch.uint8) for x in (first, other)))


def _is_rounded_from(floats: Tensor, weight: QuantizedWeight) -> bool:
    """``convert`` knows no ties, and so may quantize a linear layer but not the embedding tied to it."""
    exact, given = (
        as_matrix(x, weight.order, weight.bank) for x in (floats.float(), weight.effective(torch.float32))
    )
    rounded = QuantizedWeight.of(exact, weight.layout, exact.device).effective(torch.float32)
    return bool(torch.dist(given, exact) <= _ROUNDING_MARGIN * torch.dist(rounded, exact))
