"""``save``: a model as one file in ComfyUI's format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.checkpoints import container, flux, folders, grouping, libraries, scales
from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.formats import comfy
from qinductor.checkpoints.notes import Notes
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.base import BY_ROW
from qinductor.layouts.weight import QuantizedWeight, Value, with_halves_swapped
from qinductor.modules import precision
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
    path: Path,
    items: Mapping[str, Item],
    notes: Notes,
    metadata: Mapping[str, str],
    progress: Callable[[str], None] = lambda name: None,
) -> None:
    planned: dict[str, Tensor | Entry] = {}
    plain = {}
    foreign: dict[str, str] = {}
    for name, item in items.items():
        if isinstance(item.like, QuantizedWeight):
            tensors, comfy_reads = _tensors(name, item.like)
            planned |= tensors
            foreign |= {} if comfy_reads else {name: item.like.layout.name}
        else:
            plain[name] = item.like
    # A tensor of the layer's own gives way to a part of the same name.
    keys = {name: name for name in grouping.mistakable(plain, items)}
    for name in keys.keys() & planned.keys():
        while keys[name] in planned or keys[name] in plain:
            keys[name] += "_own"
    planned |= {keys.get(name, name): like for name, like in plain.items()}
    notes = replace(notes, own={key: name for name, key in keys.items()})

    _warn_of_comfyui(path, items, foreign)
    with container.writing(path, planned, {**metadata, **notes.metadata}) as writer:
        for name, item in items.items():
            value = item.make()
            if isinstance(value, QuantizedWeight):
                _check(name, value)
                for key, tensor in _tensors(name, value)[0].items():
                    writer.put(key, tensor)
            else:
                writer.put(keys.get(name, name), value)
            progress(name)


def _check(name: str, weight: QuantizedWeight) -> None:
    try:
        scales.check(weight)
    except UnsupportedLayout as error:
        raise reporting.CheckpointError(
            f"qinductor: cannot write {name}: {error}, which no reader takes. A float weight with a NaN or "
            "an infinity gives such scales. Nothing was written."
        ) from None


def _warn_of_comfyui(path: Path, items: Mapping[str, Item], foreign: Mapping[str, str]) -> None:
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


def _tensors(name: str, value: QuantizedWeight) -> tuple[dict[str, Tensor], bool]:
    tensors, comfy_reads = comfy.write(value)
    return {name.removesuffix("weight") + own: tensor for own, tensor in tensors.items()}, comfy_reads


def save(model: nn.Module, path: folders.Spelled) -> None:
    """Write a model's weights, quantized or not. A file at ``path`` is replaced only by a whole one.

    There is a warning if ComfyUI cannot load the result.
    """
    target = folders.check_output(path)
    slots = {name: slot for name, slot in slots_of(model).items() if slot.persistent}
    for name, slot in slots.items():
        if slot.device.type == "meta":
            raise ValueError(f"qinductor: {name} is on the meta device, and has no values to save")
        if isinstance(slot.value, Tensor) and type(slot.value) not in (Tensor, nn.Parameter):
            raise ValueError(f"qinductor: {name} is a {type(slot.value).__name__}, which cannot be saved")
        if isinstance(slot.value, Tensor) and slot.value.layout != torch.strided:
            raise ValueError(f"qinductor: {name} is {slot.value.layout}, which cannot be saved")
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
    kept = precision.kept_in_float32(model)
    float32 = [name for name, held in names.items() if held[0] in kept and len(slots[held[0]].shape) > 1]
    write(target, items, Notes(float32=float32, model_dtypes=libraries.has_conventions(model)), {})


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
