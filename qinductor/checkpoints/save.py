"""``save``: a model as one file in ComfyUI's format."""

from collections.abc import Callable, Iterator, Mapping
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
from qinductor.layouts.weight import QuantizedWeight, Value, with_halves_swapped
from qinductor.modules import banks, precision
from qinductor.modules.slots import Slot, slots_of


@dataclass(frozen=True)
class Item:
    """A value that is made only when its turn comes, and one like it on the ``meta`` device."""

    like: Value | Entry
    make: Callable[[], Value] | None = None  # None for an entry that is copied


def write(
    path: Path,
    items: Mapping[str, Item],
    notes: Notes,
    metadata: Mapping[str, str],
    progress: Callable[[str], None] = lambda name: None,
    foreign_names: bool = False,
) -> None:
    weights = {name: item.like for name, item in items.items() if isinstance(item.like, QuantizedWeight)}
    plain = {name: item.like for name, item in items.items() if not isinstance(item.like, QuantizedWeight)}
    planned: dict[str, Tensor | Entry] = {}
    for name, weight in weights.items():
        planned |= comfy.write(name, weight)
    # A tensor of the layer's own gives way to a part of the same name.
    keys = {name: name for name in grouping.mistakable(plain, items)}
    for name in keys.keys() & planned.keys():
        while keys[name] in planned or keys[name] in plain:
            keys[name] += "_own"
    planned |= {keys.get(name, name): like for name, like in plain.items()}
    notes = replace(notes, own={key: name for name, key in keys.items()})

    def made() -> Iterator[tuple[str, Tensor | Entry]]:
        for name, item in items.items():
            if isinstance(value := item.make() if item.make else item.like, QuantizedWeight):
                _check(name, value)
                yield from comfy.write(name, value).items()
            else:
                yield keys.get(name, name), value
            progress(name)

    _warn_of_comfyui(path, weights, foreign_names)
    container.write(path, planned, {**metadata, **notes.metadata}, made())


def _check(name: str, weight: QuantizedWeight) -> None:
    try:
        scales.check(weight)
    except UnsupportedLayout as error:
        raise reporting.CheckpointError(
            f"qinductor: cannot write {name}: {error}, which no reader takes. A float weight with a NaN or "
            "an infinity gives such scales. Nothing was written."
        ) from None


def _warn_of_comfyui(path: Path, weights: Mapping[str, QuantizedWeight], foreign_names: bool) -> None:
    if foreign := [name for name, weight in weights.items() if not comfy.as_comfyui_reads(weight)]:
        name, layout = foreign[0], weights[foreign[0]].layout.name
        reporting.warn_now(
            f"ComfyUI will not load {path}, since it has no format for {len(foreign)} of its layers, such as "
            f"{name} in {layout!r}. qinductor.load_ reads the file. For ComfyUI, quantize linear layers with "
            f"one of the schemes {', '.join(comfy.FORMATS)}."
        )
    elif any(map(flux.is_diffusers_name, weights)):
        reporting.warn_now(
            f"{path} keeps diffusers' names, under which ComfyUI does not load a quantized FLUX. It needs q, "
            "k and v as one weight, which takes a plain FLUX.1 whose layers have no scale for the whole "
            "weight. qinductor.load_ reads the file. For ComfyUI, run `qinductor convert` on a file with "
            "BFL's names."
        )
    elif weights and foreign_names:
        reporting.warn_now(
            f"{path} keeps diffusers' names, and ComfyUI has others for this model. qinductor.load_ reads "
            "the file. For ComfyUI, run `qinductor convert` on a float file that ComfyUI loads."
        )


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
    names = bfl or {
        name if slot.is_quantized else banks.float_name(name): [name] for name, slot in slots.items()
    }
    items = {}
    for name, held in names.items():
        make = partial(_gather, [slots[own] for own in held], names is bfl and flux.has_swapped_halves(name))
        items[name] = Item(make(on_meta=True), make)
    kept = precision.kept_in_float32(model)
    float32 = [name for name, held in names.items() if held[0] in kept and len(slots[held[0]].shape) > 1]
    write(
        target,
        items,
        Notes(float32=float32, model_dtypes=libraries.has_conventions(model)),
        {},
        foreign_names=not bfl and libraries.is_named_unlike_comfyui(model),
    )


def _can_stack(values: list[Value]) -> bool:
    weights = [value for value in values if isinstance(value, QuantizedWeight)]
    if not weights or any(weight.layout.blocks for weight in weights):
        return not weights
    scales = {weight.parts["scales"][0].item() for weight in weights if weight.layout.per_tensor}
    return len(weights) == len(values) and len(scales) <= 1 and all(map(weights[0].stacks_with, weights[1:]))


def _gather(slots: list[Slot], swapped: bool, *, on_meta: bool = False) -> Value:
    values = [slot.value.to("meta") if on_meta else slot.value for slot in slots]
    value = values[0]
    if len(values) > 1:
        value = torch.cat(values) if isinstance(value, Tensor) else QuantizedWeight.stacked(values)  # type: ignore[arg-type]
    return with_halves_swapped(value.detach() if isinstance(value, Tensor) else value) if swapped else value
