"""The files that make up a checkpoint."""

from pathlib import Path
from typing import Any

from qinductor.checkpoints import container
from qinductor.checkpoints.container import Entry
from qinductor.reporting import CheckpointError

_SUFFIXES = (".safetensors", ".sft")


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > container.MAX_HEADER_BYTES:
        raise CheckpointError(
            f"qinductor: {path} is over the limit of {container.MAX_HEADER_BYTES >> 20} MiB"
        )
    return container.parse_object(path.read_bytes(), str(path))


def shards(path: Path) -> list[Path]:
    """``path`` is a file, an index of shards, or a folder."""
    if path.is_dir():
        indices = sorted(path.glob("*.safetensors.index*.json"))
        if len(indices) > 1:
            raise CheckpointError(
                f"qinductor: {path} has several checkpoints. Give the path of one: "
                + ", ".join(index.name for index in indices)
            )
        files = (
            shards(indices[0])
            if indices
            else sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)
        )
        if not files:
            hint = (
                " It is a pipeline: give the folder of one model in it."
                * (path / "model_index.json").exists()
            )
            raise CheckpointError(f"qinductor: {path} has no safetensors file.{hint}")
        return files
    if path.suffix != ".json":
        return [path]
    names = read_json(path).get("weight_map")
    if not isinstance(names, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in names.values()
    ):
        raise CheckpointError(f"qinductor: {path} has no weight_map of files beside it")
    files = [path.parent / name for name in sorted(set(names.values()))]
    if missing := [file.name for file in files if not file.is_file()]:
        raise CheckpointError(f"qinductor: {path} names shards that are missing: {', '.join(missing)}")
    return files


def read_headers(files: list[Path]) -> tuple[dict[str, Entry], list[dict[str, str]]]:
    """All the tensors, and each file's metadata."""
    entries: dict[str, Entry] = {}
    metadata = []
    for file in files:
        own, own_metadata = container.read_header(file)
        for name in own.keys() & entries.keys():
            raise CheckpointError(
                f"qinductor: {name} is in both {entries[name].path} and {file}. Give the path of one."
            )
        entries |= own
        metadata.append(own_metadata)
    return entries, metadata
