"""The memory that a compiled model takes beside its weights, which ComfyUI does not see coming."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from qinductor.integrations.comfyui import linears
from qinductor.layouts.serialized import FLOATS
from qinductor.options import Options
from qinductor.weights import store

# The options of each model's last run, for which its weights may have copies.
_last_options: weakref.WeakKeyDictionary[nn.Module, Mapping[str, Any]] = weakref.WeakKeyDictionary()


def make_way(patcher: Any, blocks: Sequence[nn.Module], given: Mapping[str, Any]) -> int:
    """Free the copies that other options left. Returns about how many more bytes a run will take."""
    from comfy.model_management import get_total_memory

    options, floats, needed = Options.read(given, os.environ), [], 0
    for block in blocks:
        names = {layer: name for name, layer in block.named_modules()}
        for _, _, layer in linears.find(block):
            weight, name = layer.weight, names[layer]
            if linears.is_quantized_tensor(weight):
                # Codes of four bits are reordered for the kernels.
                needed += weight.nbytes if weight.nbytes < weight.numel() else 0
            elif weight.dtype in FLOATS:
                floats.append(weight)
                # The backend tells a modulation layer by its graph, and there is none yet.
                stays = options.scheme == "none" or "mod" in name or options.why_float(name, *weight.shape)
                needed += 0 if stays else weight.numel()
    if _last_options.get(patcher.model, given) != given:
        store.forget(floats)
    _last_options[patcher.model] = given
    # Only the part of a model that fits on the device has lasting copies.
    fitting = min(get_total_memory(patcher.load_device) / (patcher.model_size() + needed), 1)
    return max(int(needed * fitting) - store.bytes_held(floats), 0)
