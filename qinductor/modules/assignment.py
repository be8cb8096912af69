"""What ``layer.weight = value`` and ``layer.weight.data = value`` do to layers that hold a quantized weight.

As in float layers, the first leaves the old weight and its other layers as they are, and the second reaches
them all. Both bring new buffers, so that a view of the old ones can be assigned to restore them.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from qinductor import _torch
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules.history import History
from qinductor.modules.placeholder import Placeholder
from qinductor.modules.tie import Tie
from qinductor.modules.view import Origin, WeightView

# Layers are tied by being handed the same codes, or by being assigned the same parameter.
_by_codes: weakref.WeakValueDictionary[int, Tie] = weakref.WeakValueDictionary()
_by_parameter = WeakTensorKeyDictionary()


def assign(layer: Any, value: Tensor) -> None:
    if _has_parts_for(layer, value) and value.origin.parts is None:  # type: ignore[attr-defined]
        origin = value.origin  # type: ignore[attr-defined]
        install([layer], origin.tie, *origin.tie.held(origin.layer))
        return
    reference, version = _by_parameter.get(value, (lambda: None, None))
    if (tie := reference()) is not None and tie.layers:
        install([layer], tie, *tie.held())
        if version != _torch.version(value):
            assign_data(layer, value)
    else:
        _replace(layer, value, Tie())
    if isinstance(value, nn.Parameter):
        _by_parameter[value] = weakref.ref(layer.weight_tie), _torch.version(value)


def assign_data(layer: Any, value: Tensor) -> None:
    """``weight.data += change`` ends by assigning the weight to itself."""
    if not (isinstance(value, WeightView) and value.is_whole and value.key == id(layer.weight_codes)):
        _replace(layer, value, layer.weight_tie)


def _replace(layer: Any, value: Tensor, tie: Tie) -> None:
    layer.weight_tie.check_writable()
    old, dtype, history = layer.own_weight, layer.weight_dtype, layer.weight_tie.history
    if _has_parts_for(layer, value):
        new, dtype = _with_each_part(value.origin.stored, Tensor.detach), value.dtype  # type: ignore[attr-defined]
        history = history if new.text == old.text else History()
    else:
        new, history = history.after(old, value, dtype, rounded=True)
        if new is old and value.is_floating_point():  # it was only cast or moved
            new, dtype = old.to(value.device), value.dtype
        new = apart(new, old)
    install({layer, *tie.layers}, tie, new, dtype)
    tie.changed(history)


def _has_parts_for(layer: Any, value: Tensor) -> bool:
    if not isinstance(value, WeightView) or not value.is_whole:
        return False
    theirs, own = value.origin.stored, layer.own_weight
    return (theirs.shape, theirs.order) == (own.shape, own.order)


def apart(new: QuantizedWeight, old: QuantizedWeight) -> QuantizedWeight:
    """``new``, with copies of the parts that it shares with ``old``."""
    shared = set(map(id, old.parts.values()))
    return _with_each_part(new, lambda part: part.clone() if id(part) in shared else part)


def _with_each_part(weight: QuantizedWeight, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    # Parts made under inference mode could not be written again outside it.
    with torch.inference_mode(False):
        return replace(weight, parts={name: change(part) for name, part in weight.parts.items()})


def tie_of(weight: QuantizedWeight) -> Tie:
    """That of the layers which hold these very codes, or a new one."""
    codes = weight.parts["codes"]
    tie = _by_codes.get(id(codes))
    return tie if tie is not None and any(layer.weight_codes is codes for layer in tie.layers) else Tie()


def install(layers: Iterable[Any], tie: Tie, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Make these layers hold a weight, as members of a tie."""
    buffers = {f"weight_{name}": part for name, part in weight.parts.items()}
    listed = next((layer._parameters.get("weight") for layer in tie.layers), None)
    for layer in layers:
        leave(layer, keep=buffers)
        layer._buffers.update(buffers)
        vars(layer).update(
            weight_form=weight.text, weight_buffers=tuple(buffers), weight_dtype=dtype, weight_tie=tie
        )
        tie.layers.add(layer)
    tie.left = None
    _by_codes[id(weight.parts["codes"])] = tie
    placeholder = Placeholder.of(tie, partial(_present_weight, tie))
    if isinstance(listed, Placeholder) and listed.is_meta == placeholder.is_meta:
        # It keeps its identity, or a loop over `parameters()` would meet it again in the next layer.
        with _torch.without_subclass_functions():
            listed.data, placeholder = placeholder, listed
    for layer in tie.layers:
        layer._parameters["weight"] = placeholder


def leave(layer: Any, keep: Collection[str] = ()) -> None:
    """Take a layer out of its tie, and the weight's buffers out of the layer."""
    if (tie := vars(layer).pop("weight_tie", None)) is not None:
        tie.layers.discard(layer)
        if not tie.layers:
            tie.left = layer.own_weight, layer.weight_dtype
    for name in vars(layer).pop("weight_buffers", ()):
        if name not in keep:
            del layer._buffers[name]


def _present_weight(tie: Tie) -> WeightView:
    return WeightView(Origin(next(iter(tie.layers), None), tie, tie.held()[1]))


def is_in_another_module(value: Tensor, layer: nn.Module) -> bool:
    """A parameter does not know its modules, but the garbage collector knows their ``_parameters``."""
    owners = gc.get_referrers(value) if isinstance(value, nn.Parameter) else []
    dicts = [x for x in owners if type(x) in (dict, OrderedDict) and x is not layer._parameters]
    # What refers to a module's attribute is the module or its `__dict__`, by the version of Python.
    attributes = (
        vars(x) if issubclass(type(x), nn.Module) else x for x in dicts and gc.get_referrers(*dicts)
    )
    return any(type(x) is dict and x.get("_parameters") is own for x in attributes for own in dicts)
