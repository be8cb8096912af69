"""The identity of a quantized weight, which a ``Parameter`` is for a float one."""

import weakref
from typing import Any

import torch
from torch import Tensor

from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules.history import History
from qinductor.reporting import QinductorError


class Tie:
    """The layers that share a weight, most often one. Whatever changes the weight changes it in all."""

    def __init__(self) -> None:
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.history = History()
        # Stands for the present values, and is replaced when they change.
        self.version = object()
        # The version at which a placeholder was last copied to a plain tensor, as in offloading.
        self.lent: object = None
        # Whether offloading has left memory without values in the parts' place.
        self.is_on_disk = False
        # What the last layer held when it left, so that the weight can be assigned back.
        self.left: tuple[QuantizedWeight, torch.dtype] | None = None

    def held(self, layer: Any = None) -> tuple[QuantizedWeight, torch.dtype]:
        """The weight and its type. Offloading moves each layer's parts apart, so one may be asked for."""
        if layer is None or vars(layer).get("weight_tie") is not self:
            layer = next(iter(self.layers), None)
        if layer is not None:
            return layer.own_weight, layer.weight_dtype
        if self.left is None:
            raise ReferenceError("qinductor: the layer of this quantized weight has been deleted")
        return self.left

    def overwrite(
        self, stored: QuantizedWeight, values: Tensor, dtype: torch.dtype, *, rounded: bool
    ) -> None:
        """Write to the parts of ``stored``, which the layers hold or once held, as an in-place op does."""
        self.check_writable()
        held = {id(layer.weight_codes): layer.own_weight for layer in self.layers}
        is_held = id(stored.parts["codes"]) in held
        new, history = self.history.after(stored, values, dtype, rounded=rounded)
        if new is stored:
            return
        with torch.no_grad():
            for weight in held.values() if is_held else [stored]:
                for name, part in new.parts.items():
                    weight.parts[name].copy_(part)
        self.changed(history if is_held else self.history)

    def check_writable(self) -> None:
        if self.is_on_disk:
            raise QinductorError(
                "qinductor: the quantized weight is offloaded to disk, and cannot be written. For a LoRA, "
                "merge first and offload then, or leave it unfused."
            )

    def changed(self, history: History) -> None:
        self.history, self.version = history, object()
