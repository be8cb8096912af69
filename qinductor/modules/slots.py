"""The places in a model that hold its tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qinductor.layouts.weight import Value
from qinductor.modules.holder import Holder


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    tie: int  # the same for slots that hold one tensor
    persistent: bool = True

    @property
    def is_quantized(self) -> bool:
        return self.attribute == "weight" and isinstance(self.module, Holder)

    @property
    def value(self) -> Value:
        return getattr(self.module, "stored_weight" if self.is_quantized else self.attribute)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By the names of the float model's ``state_dict``. They keep no tensor alive."""
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        tensors: dict[str, Tensor | None] = {**module._parameters, **module._buffers}
        ties = {attribute: id(tensor) for attribute, tensor in tensors.items()}
        if isinstance(module, Holder):
            tensors = {"weight": module.weight} | {
                a: t for a, t in tensors.items() if a not in module.weight_buffers
            }
            ties["weight"] = ties["weight_codes"]
        for attribute, tensor in tensors.items():
            if tensor is not None:
                persistent = attribute not in module._non_persistent_buffers_set
                slot = Slot(
                    module,
                    attribute,
                    tuple(tensor.shape),
                    tensor.dtype,
                    tensor.device,
                    ties[attribute],
                    persistent,
                )
                slots[plain_name(f"{prefix}.{attribute}").removeprefix(".")] = slot
    return slots


def plain_name(name: str) -> str:
    """A name without the wrappers of ``torch.compile``."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")
