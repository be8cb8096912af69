"""The type that each of a model's tensors has after ``load_``: the one that ``from_pretrained`` gives."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from qinductor.checkpoints import folders, libraries
from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts.serialized import FLOATS
from qinductor.layouts.weight import Value
from qinductor.modules import precision
from qinductor.modules.slots import Slot

_COMPUTED_IN = (*FLOATS, torch.float64)


def choose(
    model: nn.Module,
    slots: Mapping[str, Slot],
    checkpoint: Checkpoint,
    in_file: Mapping[str, Value],
    dtype: torch.dtype | None,
) -> tuple[dict[str, torch.dtype], dict[str, Tensor]]:
    """A type for each slot, and values for those on the ``meta`` device that the model's library computes.

    ``in_file`` has what the file holds for a slot, on the ``meta`` device.
    """
    kept = precision.kept_in_float32(model)
    plain = {name: value for name, value in in_file.items() if isinstance(value, Tensor)}
    models = _commonest(slot for name, slot in slots.items() if name not in kept) or torch.float32
    files = _commonest(value for name, value in plain.items() if name not in kept)
    as_saved = dtype is None and checkpoint.notes.model_dtypes
    follows_file = dtype is None and _has_no_type_yet(model)
    if follows_file:
        found = {precision.library_of(type(module)) for module in libraries.models_in(model).values()}
        if as_saved:
            dtype = files
        elif found == {"transformers"}:  # its `dtype="auto"`. diffusers stays in float32
            dtype = _configured(checkpoint) or files

    filled = {slots[name].tie for name in in_file}
    unfilled = {name: slot for name, slot in slots.items() if slot.tie not in filled}
    built: dict[str, torch.dtype] = {}
    computed: dict[str, Tensor] = {}
    is_cast = dtype in _COMPUTED_IN and (dtype, models) != (torch.float32, torch.float32)
    if is_cast or any(slot.device.type == "meta" for slot in unfilled.values()):
        built, computed = libraries.as_built(model, dtype if dtype in _COMPUTED_IN else models, unfilled)
    widened = precision.kept_in_float32(model, dtype or models) if kept else set()

    def dtype_of(name: str, slot: Slot) -> torch.dtype:
        stored = plain[name].dtype if name in plain else None
        if not slot.dtype.is_floating_point or (stored == slot.dtype and stored.itemsize == 1):
            return slot.dtype
        if name in unfilled:
            return built.get(name, slot.dtype) if is_cast else slot.dtype
        if as_saved and stored in _COMPUTED_IN and (follows_file or stored == slot.dtype):
            return stored
        if name in widened and (dtype or slot.dtype.itemsize < 4):
            return torch.float32
        return built.get(name, dtype) if is_cast and dtype else dtype or slot.dtype

    chosen = {name: dtype_of(name, slot) for name, slot in slots.items()}
    if as_saved and follows_file:  # a quantized weight has no type in the file, but its bias has
        biases = {name: name.removesuffix("weight") + "bias" for name in in_file.keys() - plain.keys()}
        chosen |= {name: chosen[bias] for name, bias in biases.items() if bias in plain}
    return chosen, computed


def _has_no_type_yet(model: nn.Module) -> bool:
    """Whether this is an empty model of either library, still in the float32 that it was built in."""
    floats = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    is_empty = all(parameter.is_meta and parameter.dtype == torch.float32 for parameter in floats)
    return bool(floats and is_empty and libraries.has_conventions(model))


def _commonest(tensors: Iterable[Tensor | Slot]) -> torch.dtype | None:
    sizes = Counter[torch.dtype]()
    for tensor in tensors:
        if tensor.dtype in _COMPUTED_IN and getattr(tensor, "persistent", True):
            sizes[tensor.dtype] += math.prod(tensor.shape)
    return sizes.most_common(1)[0][0] if sizes else None


def _configured(checkpoint: Checkpoint) -> torch.dtype | None:
    config = folders.read_config(checkpoint.path)
    name = f"torch.{config.get('dtype') or config.get('torch_dtype')}"
    return next((dtype for dtype in _COMPUTED_IN if str(dtype) == name), None)
