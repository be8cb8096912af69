"""The files that make up a checkpoint, and the paths that may be written beside them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qinductor.checkpoints import container, gguf
from qinductor.checkpoints.container import Entry
from qinductor.reporting import CheckpointError

Spelled = str | os.PathLike[str]
# The files, all their tensors, and each one's metadata.
Contents = tuple[list[Path], dict[str, Entry], list[dict[str, str]]]

_WEIGHTS = re.compile(r".*\.(safetensors|sft)", re.IGNORECASE | re.DOTALL)
_INDEX = re.compile(r".*\.(safetensors|sft)(\..*)?\.index(\..*)?\.json", re.IGNORECASE | re.DOTALL)
_NUMBERED = re.compile(r"[-_.](\d+)[-_]of[-_](\d+)(?=\.)", re.IGNORECASE)
# What transformers and diffusers call a model's file.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_SHOWN = 4


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def located(path: Spelled) -> Path:
    """Every path that a user gives passes through here once, so that what is checked is what is opened."""
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > container.MAX_HEADER_BYTES:
        raise CheckpointError(f"qinductor: {path} is over the limit of {container.LIMIT}")
    return container.parse_object(path.read_bytes(), str(path))


def read_config(path: Path) -> dict[str, Any]:
    """The ``config.json`` of a checkpoint's folder, or nothing."""
    config = (path if path.is_dir() else path.parent) / "config.json"
    return read_json(config) if config.is_file() else {}


def read(path: Path) -> Contents:
    """``path`` is a file, an index or a folder."""
    listing = _listing(path) if path.is_dir() else []
    index = _index_among(listing) if path.is_dir() else path if _is_json(path) else None
    if index:
        places = _weight_map(index)
        files = [index.parent / name for name in sorted(set(places.values()))]
        if missing := [file.name for file in files if not file.is_file()]:
            raise CheckpointError(f"qinductor: {index} names shards that are missing: {', '.join(missing)}")
        if rivals := [file for file in listing if file not in files and _rivals(file, index)]:
            raise _several([index, *rivals])
    else:
        places, files = {}, _unindexed(path, listing) if path.is_dir() else [path]
    _, entries, metadata = read_files(files)
    if lost := [name for name in places if name not in entries]:
        raise CheckpointError(
            f"qinductor: {index} does not belong to its shards: it lists {some(lost)}, which "
            f"{places[lost[0]]} and the others lack"
        )
    return files, entries, metadata


def read_files(files: list[Path]) -> Contents:
    entries: dict[str, Entry] = {}
    metadata = []
    for file in files:
        own, own_metadata = (gguf if gguf.is_gguf(file) else container).read_header(file)
        if twice := next((name for name in own if name in entries), None):
            raise CheckpointError(
                f"qinductor: {twice} is in both {entries[twice].path} and {file}. Give the path of one."
            )
        entries |= own
        metadata.append(own_metadata)
    return files, entries, metadata


def _listing(folder: Path) -> list[Path]:
    """On a foreign file system, macOS keeps each file's attributes in one whose name starts with ``._``."""
    return sorted(file for file in folder.iterdir() if not file.name.startswith("._") and not file.is_dir())


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _several(files: list[Path]) -> CheckpointError:
    return CheckpointError(
        f"qinductor: {files[0].parent} has several checkpoints. Give the path of one: "
        + ", ".join(file.name for file in files)
    )


def _index_among(listing: list[Path]) -> Path | None:
    indices = [file for file in listing if _INDEX.fullmatch(file.name)]
    if len(indices) > 1:
        raise _several(indices)
    return indices[0] if indices else None


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise CheckpointError(f"qinductor: {index} has no weight_map of files beside it")
    return dict(places or {})


def _rivals(file: Path, index: Path) -> bool:
    """Whether a file that the index does not list is named as another save of the same model would be."""
    stem, indexed = (_NUMBERED.sub("", own.name).lower().split(".")[0] for own in (file, index))
    return bool(_WEIGHTS.fullmatch(file.name)) and stem in (indexed, *_USUAL_STEMS)


def _series(file: Path) -> tuple[str, int] | None:
    """What ``model-00001-of-00002.safetensors`` has in common with the other shards: a name and a count."""
    found = _NUMBERED.search(file.name)
    return found and (_NUMBERED.sub("", file.name).lower(), int(found[2]))


def is_shard(file: Path) -> bool:
    """Whether a file is named as one of several."""
    series = _series(file)
    return series is not None and series[1] > 1


def _unindexed(folder: Path, listing: list[Path]) -> list[Path]:
    files = [file for file in listing if _WEIGHTS.fullmatch(file.name)]
    files = files or [file for file in listing if file.suffix.lower() == ".gguf"]
    if not files:
        names = [file.name for file in listing]
        hint = f" It has {some(names)}." if names else ""
        if "model_index.json" in names:
            hint = " It is a pipeline: give the folder of one model in it."
        raise CheckpointError(f"qinductor: {folder} has no safetensors file.{hint}")
    series, *others = {_series(file) for file in files}
    if others:
        raise _several(files)
    if series:
        numbers = {int(found[1]) for file in files if (found := _NUMBERED.search(file.name))}
        first = 0 if 0 in numbers else 1
        if len(numbers) < series[1]:
            missing = next(n for n in range(first, first + series[1]) if n not in numbers)
            raise CheckpointError(
                f"qinductor: {folder} has no index, and shard {missing} of {series[1]} is missing: it has "
                f"only {some(file.name for file in files)}"
            )
    return files


def check_output(spelled: Spelled) -> Path:
    """The path at which to write a whole checkpoint. Raises if that would break one of several files."""
    path = located(spelled)
    is_special = path.exists() and not path.is_file()
    if is_special or os.fsdecode(spelled).endswith(("/", os.sep)) or not path.parent.is_dir():
        raise CheckpointError(f"qinductor: cannot write {spelled}: it must be a file in a folder that exists")
    if _is_json(path) or (path.is_file() and (is_shard(path) or _is_listed(path))):
        why = "a .json file is a config or an index" if _is_json(path) else "it is one shard of a checkpoint"
        raise CheckpointError(f"qinductor: cannot write {path}: {why}, and is never overwritten")
    return path


def _is_listed(path: Path) -> bool:
    """Whether an index names the file beside others."""
    for index in (file for file in _listing(path.parent) if _INDEX.fullmatch(file.name)):
        try:
            names = set(_weight_map(index).values())
        except (CheckpointError, OSError):  # such an index makes no checkpoint of the file
            continue
        if len(names) > 1 and _is_among(path, [path.parent / name for name in names]):
            return True
    return False


def _is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


def check_apart(output: Path, source: Path, files: list[Path]) -> None:
    """Raise if writing ``output`` would replace part of the checkpoint at ``source``, or pass for part."""
    beside = _listing(files[0].parent)
    inputs = beside if source.is_dir() else [source, *files, *filter(_is_json, beside)]
    if _is_among(output, inputs):
        raise CheckpointError(f"qinductor: {output} is the input or part of it, and is never overwritten")
    if source.is_dir() and _is_among(output.parent, [source]):
        index = _index_among(beside)
        if _rivals(output, index) if index else _WEIGHTS.fullmatch(output.name):
            raise CheckpointError(
                f"qinductor: {output} would leave two checkpoints in the input's folder. Write it elsewhere."
            )
