"""Which tensor of a file goes where in a model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qinductor import reporting
from qinductor.checkpoints import converters, flux, folders, libraries, pieces
from qinductor.checkpoints.folders import some
from qinductor.checkpoints.pieces import Piece
from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.weight import Value
from qinductor.modules import banks
from qinductor.modules.slots import Slot, plain_name
from qinductor.options import matches
from qinductor.reporting import CheckpointError

# The other models that may share a file with a diffusion model.
_NEIGHBOURS = ("vae", "text_encoders", "first_stage_model", "cond_stage_model", "conditioner")
_COMFYUI_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")
# Which kernel of attention ComfyUI should prefer. It is no weight.
_ATTENTION_SETTINGS = "*.comfy_attention.config"


@dataclass(frozen=True)
class _Naming:
    """One way in which a file may name the model's tensors."""

    pieces: Mapping[str, list[Piece]]  # of each of the model's tensors, by the file's names without a prefix
    spellings: Callable[[str], Sequence[str]] = lambda name: (name,)
    # What the model would call a tensor of the file that it has no place for. None if it is to be dropped.
    spare: Callable[[str], str | None] = lambda name: name


@dataclass
class Match:
    """One reading of the file's names."""

    checkpoint: Checkpoint
    slots: Mapping[str, Slot]
    prefix: str
    pieces: dict[str, list[Piece]]  # of each of the model's tensors that the file has
    missing: list[str]
    naming: _Naming
    _last: tuple[Any, Any] = (None, None)

    @property
    def sources(self) -> dict[str, str]:
        """For each tensor of the file that is used, one of the model's that is made of it."""
        return {piece.source: name for name, pieces in self.pieces.items() for piece in pieces}

    def source_of(self, name: str) -> str:
        return self.pieces[name][0].source

    def read(self, name: str, device: torch.device | str) -> Value:
        """One of the model's tensors. Those with one source are best read one after the other."""
        shape, own = self.slots[name].shape, self.pieces[name]
        try:
            return pieces.assemble(
                own, [piece.of(self._source(piece, shape, device)) for piece in own], shape
            )
        except UnsupportedLayout as error:
            raise self.checkpoint.error(self.source_of(name), error) from None

    def _source(self, piece: Piece, shape: tuple[int, ...], device: torch.device | str) -> Value:
        arguments = piece.source, piece.source_shape(shape), device
        value = self._last[1] if self._last[0] == arguments else self.checkpoint.read(*arguments)
        self._last = (arguments, value) if piece.span else (None, None)
        return value


def best_match(
    checkpoint: Checkpoint, model: nn.Module, slots: Mapping[str, Slot], prefix: str | None
) -> Match:
    """Also has the checkpoint tell its layers apart anew, since the model shows which tensors are its own."""
    keys, optional = _by_plain_name(checkpoint.names), libraries.may_be_missing(model)

    def match(keys: Mapping[str, str], prefix: str, naming: _Naming) -> Match:
        def key_of(piece: Piece) -> str:
            spelled = (
                prefix + name for own in naming.spellings(piece.source) for name in banks.spellings(own)
            )
            return next((keys[key] for key in spelled if key in keys), "")

        named = {name: [replace(x, source=key_of(x)) for x in own] for name, own in naming.pieces.items()}
        found = {name: own for name, own in named.items() if all(piece.source for piece in own)}
        filled = {slots[name].tie for name in found}
        lacking = (
            own for name, own in naming.pieces.items() if slots[name].tie not in filled and not optional(name)
        )
        return Match(
            checkpoint, slots, prefix, found, [*dict.fromkeys(prefix + x[0].source for x in lacking)], naming
        )

    def prefixes(naming: _Naming) -> list[str]:
        return _prefixes(keys, [own[0].source for own in naming.pieces.values()])

    found = [
        match(keys, start, naming)
        for naming in _namings(model, slots)
        for start in (prefixes(naming) if prefix is None else [_dotted(prefix)])
    ]
    if all(x.missing for x in found):
        usual = next(
            start for start in _COMFYUI_PREFIXES if any(key.startswith(start) for key in ["", *keys])
        )
        start = usual if prefix is None else _dotted(prefix)
        found += [match(keys, start, naming) for naming in _converted(checkpoint, model, slots, start)]
    whole = [x for x in found if not x.missing]
    whole = [x for x in whole if x.naming is whole[0].naming]
    if len(whole) > 1 and whole[0].prefix:
        raise CheckpointError(
            f"qinductor: {checkpoint.path} holds the model more than once. Choose with `prefix`: "
            + some(repr(x.prefix) for x in whole)
        )
    best = whole[0] if whole else max(found, key=lambda x: len(x.sources))
    checkpoint.group({source: slots[name].dtype for source, name in best.sources.items()})
    return match(_by_plain_name(checkpoint), best.prefix, best.naming)


def _by_plain_name(keys: Collection[str]) -> dict[str, str]:
    """The ``state_dict`` of a compiled model has the wrappers' names in it."""
    return {plain_name(key): key for key in sorted(keys, key=len, reverse=True)}


def _namings(model: nn.Module, slots: Mapping[str, Slot]) -> Iterator[_Naming]:
    own = [name for name, slot in slots.items() if slot.persistent]
    older = libraries.older_names(model, own)
    yield _Naming({name: [Piece(name)] for name in own}, lambda name: (name, older.get(name, name)))
    if bfl := flux.file_names(own):
        found: dict[str, list[Piece]] = {}
        for source, held in bfl.items():
            shapes = [slots[name].shape for name in held]
            found |= zip(
                held, pieces.split(source, shapes, swapped=flux.has_swapped_halves(source)), strict=True
            )
        yield _Naming(found, flux.spellings)
    base = libraries.base_prefix(model) or ""
    short = {name.removeprefix(base) for name in own}
    if short != {*own} and len(short) == len(own):
        yield _Naming(
            {name: [Piece(name.removeprefix(base))] for name in own},
            lambda name: (name, older.get(base + name, name).removeprefix(base)),
            lambda name: base + name,
        )


def _converted(
    checkpoint: Checkpoint, model: nn.Module, slots: Mapping[str, Slot], prefix: str
) -> list[_Naming]:
    """The naming that the model's library would read the file by, if it has one for such a file."""
    names = {
        name.removeprefix(prefix): key
        for name, key in _by_plain_name(checkpoint).items()
        if name.startswith(prefix)
    }
    shapes = {name: checkpoint.entries[key].shape for name, key in names.items() if not is_neighbour(name)}
    try:
        convert = converters.converter_of(model)
        traced = pieces.trace(convert, shapes) if convert else {}
    except Exception:  # a converter may raise anything at a file that it was not written for
        return []
    given = {piece.source: name for name, own in traced.items() for piece in own}
    own = {
        name: traced.get(banks.float_name(name), [Piece(name)]) for name in slots if slots[name].persistent
    }
    return [_Naming(own, spare=given.get)] if traced and all(own.values()) else []


def is_neighbour(name: str) -> bool:
    return any(matches(glob, name) for glob in _NEIGHBOURS)


def _dotted(prefix: str) -> str:
    return f"{plain_name(prefix.rstrip('.'))}.".lstrip(".")


def _prefixes(keys: Collection[str], names: list[str]) -> list[str]:
    """None, and each one under which the file has one of the first or last names."""
    endings = [f".{name}" for name in names[:2] + names[-2:]]
    return sorted({""} | {_dotted(key.removesuffix(e)) for key in keys for e in endings if key.endswith(e)})


def unused(match: Match, model: nn.Module, ignore: Sequence[str] = ()) -> list[str]:
    """The tensors under the prefix that the model neither takes nor is known to do without."""
    is_expected, slots = libraries.may_be_unused(model, match.slots), match.slots
    return [
        key
        for key, name in _spare(match).items()
        if plain_name(key).startswith(match.prefix)
        and not any(
            own is None or own in slots or is_expected(own) for own in (name, match.naming.spare(name))
        )
        and not any(
            matches(glob, own) for glob in (*_NEIGHBOURS, _ATTENTION_SETTINGS, *ignore) for own in (name, key)
        )
    ]


def _spare(match: Match) -> dict[str, str]:
    used = match.sources
    return {key: plain_name(key).removeprefix(match.prefix) for key in match.checkpoint if key not in used}


def check(match: Match, model: nn.Module, ignore: Sequence[str], *, strict: bool) -> None:
    """Raise unless the file fills the model, and the model takes all that lies under the prefix."""
    checkpoint = match.checkpoint
    problems = [f"It lacks {some(match.missing)}."] if match.missing else []
    if match.missing and folders.is_shard(checkpoint.path):
        problems.append("It is named as one shard of several: give the folder or the index.")
    if extra := unused(match, model, ignore):
        problems.append(f"The model has no place for {some(extra)}; `ignore` takes globs of tensors to omit.")
    if problems:
        raise CheckpointError(f"qinductor: {checkpoint.path} does not fit the model. {' '.join(problems)}")
    spare = [own for names in _spare(match).items() for own in names]
    for glob in ignore:
        if not any(matches(glob, own) for own in spare):
            reporting.warn_now(f"{glob!r} in ignore matches no tensor that the model lacks", strict=strict)
