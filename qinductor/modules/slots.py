"""The places in a model that hold its tensors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from qinductor.layouts.weight import QuantizedWeight, Value
from qinductor.modules import banks
from qinductor.modules.holder import Holder, hold, release


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    tie: int  # the same for slots that hold one tensor
    persistent: bool = True
    overlaps: bool = False  # whether a different tensor of the model lies in the same memory

    @property
    def layer(self) -> nn.Module | None:
        """The module, if this is its ``weight``."""
        return self.module if self.attribute == "weight" else None

    @property
    def bank_order(self) -> tuple[int, ...] | None:
        return banks.order_of(self.module, self.attribute, self.shape)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.layer, Holder)

    @property
    def value(self) -> Value:
        return getattr(self.module, "stored_weight" if self.is_quantized else self.attribute)

    def put(self, value: Tensor) -> None:
        """Replace a float tensor. A parameter stays one, and as trainable as it was."""
        if self.attribute not in self.module._parameters:
            value = value.detach() if isinstance(value, nn.Parameter) else value
        elif not isinstance(value, nn.Parameter):
            old = self.module._parameters[self.attribute]
            value = nn.Parameter(value, requires_grad=old is not None and old.requires_grad)
        setattr(self.module, self.attribute, value)


def fill(tied: Sequence[Slot], value: Value, *, in_place: bool = False) -> None:
    """Give slots one value. A float one goes ``in_place`` into their present tensor, if that can take it."""
    old: Any = tied[0].value if in_place and not tied[0].is_quantized else None
    if isinstance(value, QuantizedWeight):
        for slot in tied:
            hold(banks.holder_for(slot.module, slot.attribute), value, slot.dtype)
    elif old is not None and _takes(old, value):
        old.copy_(value)  # which the slots that are tied to it, or overlap it, share
    else:
        for slot in tied:
            if slot.is_quantized:
                release(slot.module)
            slot.put(value)
            value = cast(Tensor, slot.module._parameters.get(slot.attribute, value))


def _takes(old: Tensor, value: Tensor) -> bool:
    is_expanded = any(size > 1 and not stride for size, stride in zip(old.shape, old.stride(), strict=True))
    is_alike = (old.device, old.dtype) == (value.device, value.dtype)
    return is_alike and not old.is_inference() and not is_expanded


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By the names of the float model's ``state_dict``. They keep no tensor alive."""
    held: dict[str, tuple[nn.Module, str, Tensor, Tensor]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        tensors = {a: (x, x) for a, x in {**module._parameters, **module._buffers}.items() if x is not None}
        if isinstance(module, Holder):
            tensors = {a: pair for a, pair in tensors.items() if a not in module.weight_buffers}
            tensors["weight"] = module.weight, module.weight_codes
        for attribute, (tensor, memory) in tensors.items():
            held[plain_name(f"{prefix}.{attribute}").removeprefix(".")] = module, attribute, tensor, memory

    places = {name: _place(memory) for name, (*_, memory) in held.items()}
    ties = {place: number for number, place in enumerate(places.values())}
    overlapping = _overlapping({place for place in ties if isinstance(place, _Place)})
    return {
        name: Slot(
            module,
            attribute,
            tuple(tensor.shape),
            tensor.dtype,
            tensor.device,
            ties[places[name]],
            attribute not in module._non_persistent_buffers_set,
            places[name] in overlapping,
        )
        for name, (module, attribute, tensor, _) in held.items()
    }


def by_tie(slots: Mapping[str, Slot]) -> list[dict[str, Slot]]:
    """The slots that hold one tensor, for each tensor."""
    tied: dict[int, dict[str, Slot]] = {}
    for name, slot in slots.items():
        tied.setdefault(slot.tie, {})[name] = slot
    return list(tied.values())


class _Place(NamedTuple):
    storage: int
    start: int  # in bytes
    stop: int
    arrangement: Hashable


def _place(tensor: Tensor) -> _Place | int:
    """Where a plain tensor lies. Any other is told by its identity."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    first, size = int(tensor.storage_offset()), tensor.element_size()
    last = first + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    arrangement = tensor.shape, tensor.stride(), tensor.dtype
    return _Place(id(tensor.untyped_storage()), first * size, (last + 1) * size, arrangement)


def _overlapping(places: set[_Place]) -> set[_Place]:
    found: set[_Place] = set()
    furthest = None
    for place in sorted(places, key=lambda place: place[:3]):
        if furthest and furthest.storage == place.storage and place.start < furthest.stop:
            found |= {furthest, place}
        if not furthest or (place.storage, place.stop) > (furthest.storage, furthest.stop):
            furthest = place
    return found


def plain_name(name: str) -> str:
    """A name without the wrappers of ``torch.compile``."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")
