"""Tensors that are read already, as the contents of a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qinductor.checkpoints import gguf
from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.folders import Contents


@dataclass(frozen=True, kw_only=True)
class _Held(Entry):
    memory: Tensor  # bytes

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        own = self.memory[self.offset : self.offset + self.nbytes].to(device, copy=True)
        return (
            own.view(self.dtype).view(self.shape)
            if self.nbytes
            else own.new_empty(self.shape, dtype=self.dtype)
        )


def contents_of(tensors: Mapping[str, Any], path: Path) -> Contents:
    entries: dict[str, Entry] = {}
    for name, tensor in tensors.items():
        memory = tensor.as_subclass(Tensor).detach().reshape(-1).view(torch.uint8)
        entries[name] = _Held(path, (), tensor.dtype, tuple(tensor.shape), 0, memory=memory)
        if kind := getattr(tensor, "quant_type", None):
            entries[name] = gguf.entry(name, kind.name, tuple(tensor.quant_shape), entries[name])
    metadata = {key: text for key, text in getattr(tensors, "metadata", {}).items() if isinstance(text, str)}
    return [path], entries, [metadata]
