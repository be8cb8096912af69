"""``save``: a model as one file in ComfyUI's format."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.checkpoints import comfy, container, flux
from qinductor.checkpoints.container import Entry
from qinductor.layouts.base import BY_ROW
from qinductor.layouts.weight import QuantizedWeight, Value, with_halves_swapped
from qinductor.modules.slots import Slot, slots_of


@dataclass(frozen=True)
class Item:
    """A value that is made only when its turn comes, and one like it on the ``meta`` device."""

    like: Value | Entry
    make: Callable[[], Value | Entry]

    @classmethod
    def of(cls, entry: Entry) -> "Item":
        return cls(entry, lambda: entry)


def write(
    path: str | os.PathLike[str],
    items: Mapping[str, Item],
    metadata: Mapping[str, str],
    progress: Callable[[str], None] = lambda name: None,
) -> None:
    planned: dict[str, Tensor | Entry] = {}
    foreign = {}
    for name, item in items.items():
        tensors, comfy_reads = _tensors(name, item.like)
        planned |= tensors
        if isinstance(item.like, QuantizedWeight) and not comfy_reads:
            foreign[name] = item.like.layout.name
    if foreign:
        name, layout = next(iter(foreign.items()))
        reporting.warn_now(
            f"ComfyUI will not load {path}, since it has no format for {len(foreign)} of its layers, such as "
            f"{name} in {layout!r}. qinductor.load_ reads the file. For ComfyUI, quantize linear layers with "
            f"one of the schemes {', '.join(comfy.FORMATS)}."
        )
    elif any(
        flux.is_diffusers_name(name) and isinstance(item.like, QuantizedWeight)
        for name, item in items.items()
    ):
        reporting.warn_now(
            f"{path} keeps diffusers' names, under which ComfyUI does not load a quantized FLUX. It needs q, "
            "k and v as one weight, which takes a plain FLUX.1 whose layers have no scale for the whole "
            "weight. qinductor.load_ reads the file. For ComfyUI, run `qinductor convert` on a file with "
            "BFL's names."
        )
    with container.writing(Path(path).expanduser(), planned, metadata) as writer:
        for name, item in items.items():
            for own, tensor in _tensors(name, item.make())[0].items():
                writer.put(own, tensor)
            progress(name)


def _tensors(name: str, value: Value | Entry) -> tuple[Mapping[str, Tensor | Entry], bool]:
    if not isinstance(value, QuantizedWeight):
        return {name: value}, True
    tensors, comfy_reads = comfy.write(value)
    return {name.removesuffix("weight") + own: tensor for own, tensor in tensors.items()}, comfy_reads


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's weights, quantized or not. A file at ``path`` is replaced only by a whole one.

    There is a warning if ComfyUI cannot load the result.
    """
    slots = {name: slot for name, slot in slots_of(model).items() if slot.persistent}
    for name, slot in slots.items():
        if slot.device.type == "meta":
            raise ValueError(f"qinductor: {name} is on the meta device, and has no values to save")
        if isinstance(slot.value, Tensor) and type(slot.value) not in (Tensor, nn.Parameter):
            raise ValueError(f"qinductor: {name} is a {type(slot.value).__name__}, which cannot be saved")
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            reporting.warn_now(f"the extra state of {name or 'the model'} is not saved: only tensors are")
    bfl = flux.file_names(slots)
    if bfl and not all(_can_stack([slots[name].value for name in held]) for held in bfl.values()):
        bfl = None
    names = bfl or {name: [name] for name in slots}
    items = {}
    for name, held in names.items():
        make = partial(_gather, [slots[own] for own in held], names is bfl and flux.has_swapped_halves(name))
        items[name] = Item(make(on_meta=True), make)
    write(path, items, {})


def _can_stack(values: list[Value]) -> bool:
    weights = [value for value in values if isinstance(value, QuantizedWeight)]
    if not weights or len(values) == 1:
        return not any(weight.layout.blocks for weight in weights)
    first = weights[0]

    def shared(weight: QuantizedWeight) -> list[list[float]]:
        parts = [part for name, part in weight.parts.items() if name not in BY_ROW]
        return [
            part.flatten().tolist() for part in [*parts, weight.parts["scales"][: weight.layout.per_tensor]]
        ]

    return (
        len(weights) == len(values)
        and not first.layout.blocks
        and all(
            (weight.layout, weight.activations, list(weight.parts))
            == (first.layout, first.activations, list(first.parts))
            and shared(weight) == shared(first)
            for weight in weights
        )
    )


def _gather(slots: list[Slot], swapped: bool, *, on_meta: bool = False) -> Value:
    values = [slot.value.to("meta") if on_meta else slot.value for slot in slots]
    value = values[0]
    if len(values) > 1:
        value = torch.cat(values) if isinstance(value, Tensor) else QuantizedWeight.stacked(values)  # type: ignore[arg-type]
    return with_halves_swapped(value.detach() if isinstance(value, Tensor) else value) if swapped else value
