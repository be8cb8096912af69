"""Which tensor of a file goes where in a model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import nn

from qinductor import reporting
from qinductor.checkpoints import flux, folders, libraries
from qinductor.checkpoints.folders import some
from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.weight import Value, rows_of, with_halves_swapped
from qinductor.modules.slots import Slot, plain_name
from qinductor.options import matches
from qinductor.reporting import CheckpointError

# The other models that may share a file with a diffusion model.
NEIGHBOURS = ("vae", "text_encoders", "first_stage_model", "cond_stage_model", "conditioner")
# Which kernel of attention ComfyUI should prefer. It is no weight.
_ATTENTION_SETTINGS = "*.comfy_attention.config"


@dataclass(frozen=True)
class _Naming:
    """One way in which a file may name the model's tensors."""

    wanted: Mapping[str, list[str]]  # for each name in the file, without a prefix, the model's tensors in it
    spellings: Callable[[str], Sequence[str]]
    is_bfl: bool = False
    omitted: str = ""  # what the model has before the file's names


@dataclass(frozen=True)
class Match:
    """One reading of the file's names."""

    checkpoint: Checkpoint
    slots: Mapping[str, Slot]
    prefix: str
    sources: dict[str, list[str]]  # for each tensor of the file, the model's tensors in it
    missing: list[str]
    naming: _Naming

    def read(self, source: str, device: torch.device | str) -> Iterator[tuple[str, Value]]:
        """The model's tensors in one of the file's."""
        names = self.sources[source]
        shape = self.slots[names[0]].shape
        stops = list(accumulate(self.slots[name].shape[0] for name in names)) if len(names) > 1 else []
        value = self.checkpoint.read(source, (stops[-1], *shape[1:]) if stops else shape, device)
        try:
            if stops:
                for name, start, stop in zip(names, [0, *stops], stops, strict=False):
                    yield name, rows_of(value, slice(start, stop))
            else:
                is_swapped = self.naming.is_bfl and flux.has_swapped_halves(source)
                yield names[0], with_halves_swapped(value) if is_swapped else value
        except UnsupportedLayout as error:
            raise self.checkpoint.error(source, error) from None


def best_match(
    checkpoint: Checkpoint, model: nn.Module, slots: Mapping[str, Slot], prefix: str | None
) -> Match:
    """Also has the checkpoint tell its layers apart anew, since the model shows which tensors are its own."""
    keys, optional = _by_plain_name(checkpoint.names), libraries.may_be_missing(model)

    def match(keys: Mapping[str, str], prefix: str, naming: _Naming) -> Match:
        sources = {}
        for name, held in naming.wanted.items():
            spelled = (prefix + spelling for spelling in naming.spellings(name))
            if key := next((keys[key] for key in spelled if key in keys), None):
                sources[key] = held
        filled = {slots[name].tie for held in sources.values() for name in held}
        missing = [
            prefix + name
            for name, held in naming.wanted.items()
            if slots[held[0]].tie not in filled and not optional(held[0])
        ]
        return Match(checkpoint, slots, prefix, sources, missing, naming)

    found = [
        match(keys, start, naming)
        for naming in _namings(model, slots)
        for start in (_prefixes(keys, list(naming.wanted)) if prefix is None else [_dotted(prefix)])
    ]
    whole = [x for x in found if not x.missing]
    whole = [x for x in whole if x.naming is whole[0].naming]
    if len(whole) > 1 and whole[0].prefix:
        raise CheckpointError(
            f"qinductor: {checkpoint.path} holds the model more than once. Choose with `prefix`: "
            + some(repr(x.prefix) for x in whole)
        )
    best = whole[0] if whole else max(found, key=lambda x: len(x.sources))
    checkpoint.group({source: slots[held[0]].dtype for source, held in best.sources.items()})
    return match(_by_plain_name(checkpoint), best.prefix, best.naming)


def _by_plain_name(keys: Collection[str]) -> dict[str, str]:
    """The ``state_dict`` of a compiled model has the wrappers' names in it."""
    return {plain_name(key): key for key in sorted(keys, key=len, reverse=True)}


def _namings(model: nn.Module, slots: Mapping[str, Slot]) -> Iterator[_Naming]:
    own = {name: [name] for name, slot in slots.items() if slot.persistent}
    older = libraries.older_names(model, own)
    yield _Naming(own, lambda name: (name, older.get(name, name)))
    if bfl := flux.file_names(own):
        yield _Naming(bfl, flux.spellings, is_bfl=True)
    if (base := libraries.base_prefix(model)) and any(name.startswith(base) for name in own):
        short = {name.removeprefix(base): held for name, held in own.items()}
        if len(short) == len(own):
            yield _Naming(
                short, lambda name: (name, older.get(base + name, name).removeprefix(base)), omitted=base
            )


def _dotted(prefix: str) -> str:
    return f"{plain_name(prefix.rstrip('.'))}.".lstrip(".")


def _prefixes(keys: Collection[str], names: list[str]) -> list[str]:
    """None, and each one under which the file has one of the first or last names."""
    endings = [f".{name}" for name in names[:2] + names[-2:]]
    return sorted({""} | {_dotted(key.removesuffix(e)) for key in keys for e in endings if key.endswith(e)})


def check(match: Match, model: nn.Module, ignore: Sequence[str], *, strict: bool) -> None:
    """Raise unless the file fills the model, and the model takes all that lies under the prefix."""
    checkpoint, slots = match.checkpoint, match.slots
    is_expected = libraries.may_be_unused(model, slots)
    spare = {
        key: plain_name(key).removeprefix(match.prefix) for key in checkpoint if key not in match.sources
    }

    def is_ignored(key: str, globs: Sequence[str]) -> bool:
        return any(matches(glob, own) for glob in globs for own in (spare[key], key))

    unused = [
        key
        for key, name in spare.items()
        if plain_name(key).startswith(match.prefix)
        and not any(own in slots or is_expected(own) for own in (name, match.naming.omitted + name))
        and not is_ignored(key, (*NEIGHBOURS, _ATTENTION_SETTINGS, *ignore))
    ]
    problems = [f"It lacks {some(match.missing)}."] if match.missing else []
    if match.missing and folders.is_shard(checkpoint.path):
        problems.append("It is named as one shard of several: give the folder or the index.")
    if unused:
        problems.append(
            f"The model has no place for {some(unused)}; `ignore` takes globs of tensors to omit."
        )
    if problems:
        raise CheckpointError(f"qinductor: {checkpoint.path} does not fit the model. {' '.join(problems)}")
    for glob in ignore:
        if not any(is_ignored(key, [glob]) for key in spare):
            reporting.warn_now(f"{glob!r} in ignore matches no tensor that the model lacks", strict=strict)
