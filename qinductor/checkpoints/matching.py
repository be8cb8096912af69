"""Which tensor of a file goes where in a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qinductor.checkpoints import flux
from qinductor.checkpoints.reader import Checkpoint
from qinductor.modules.slots import Slot
from qinductor.options import matches
from qinductor.reporting import CheckpointError

# The other models that may share a file with a diffusion model.
NEIGHBOURS = ("vae", "text_encoders", "first_stage_model", "cond_stage_model", "conditioner")
_SHOWN = 4


@dataclass(frozen=True)
class Match:
    """One reading of the file's names."""

    prefix: str
    sources: dict[str, list[str]]  # for each tensor of the file, the model's tensors in it
    missing: list[str]
    is_bfl: bool


def best_match(checkpoint: Checkpoint, slots: Mapping[str, Slot], prefix: str | None) -> Match:
    own = {name: [name] for name, slot in slots.items() if slot.persistent}
    found = [
        _match(checkpoint, slots, start, wanted, is_bfl=wanted is not own)
        for wanted in (own, *filter(None, [flux.file_names(own)]))
        for start in (_prefixes(checkpoint, list(wanted)) if prefix is None else [_dotted(prefix)])
    ]
    whole = [match for match in found if not match.missing]
    if len(whole) > 1 and whole[0].prefix:
        raise CheckpointError(
            f"qinductor: {checkpoint.path} holds the model more than once. Choose with `prefix`: "
            + some([repr(match.prefix) for match in whole])
        )
    return whole[0] if whole else max(found, key=lambda match: len(match.sources))


def _dotted(prefix: str) -> str:
    return f"{prefix.rstrip('.')}.".lstrip(".")


def _prefixes(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    """None, and each one under which the file has one of the first or last names."""
    endings = [f".{name}" for name in names[:2] + names[-2:]]
    return sorted(
        {""} | {_dotted(key.removesuffix(e)) for key in checkpoint for e in endings if key.endswith(e)}
    )


def _match(
    checkpoint: Checkpoint,
    slots: Mapping[str, Slot],
    prefix: str,
    wanted: Mapping[str, list[str]],
    *,
    is_bfl: bool,
) -> Match:
    sources = {}
    for name, held in wanted.items():
        keys = (prefix + spelling for spelling in (flux.spellings(name) if is_bfl else [name]))
        if key := next((key for key in keys if key in checkpoint), None):
            sources[key] = held
    filled = {slots[name].tie for held in sources.values() for name in held}
    missing = [prefix + name for name, held in wanted.items() if slots[held[0]].tie not in filled]
    return Match(prefix, sources, missing, is_bfl)


def check(checkpoint: Checkpoint, match: Match, slots: Mapping[str, Slot], ignore: Sequence[str]) -> None:
    """Raise unless the file fills the model, and the model takes all that lies under the prefix."""

    def is_unused(key: str) -> bool:
        name = key.removeprefix(match.prefix)
        ignored = (matches(glob, own) for glob in (*NEIGHBOURS, *ignore) for own in (name, key))
        return (
            key.startswith(match.prefix)
            and key not in match.sources
            and name not in slots
            and not any(ignored)
        )

    problems = [f"It lacks {some(match.missing)}."] if match.missing else []
    if unused := list(filter(is_unused, checkpoint)):
        problems.append(
            f"The model has no place for {some(unused)}; `ignore` takes globs of tensors to omit."
        )
    if lost := [name for name, slot in slots.items() if not slot.persistent and slot.device.type == "meta"]:
        problems.append(
            f"The model's {some(lost)} would stay on the meta device, since files do not hold such buffers. "
            "Build the model under `accelerate.init_empty_weights()`, which computes them."
        )
    if problems:
        raise CheckpointError(f"qinductor: {checkpoint.path} does not fit the model. {' '.join(problems)}")


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
