"""The memory that a compiled model takes beside its weights, which ComfyUI does not see coming."""

import math
import os
import statistics
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from qinductor.integrations.comfyui import linears
from qinductor.layouts.serialized import FLOATS
from qinductor.lowerings.gemm import SPARE_BYTES
from qinductor.options import Options
from qinductor.spike.steps import USUAL_SHARE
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
            elif weight.dtype in FLOATS and not patcher.is_dynamic():  # or else it has no lasting copy
                floats.append(weight)
                # The backend tells a modulation layer by its graph, and there is none yet.
                stays = options.scheme == "none" or "mod" in name or options.why_float(name, *weight.shape)
                needed += 0 if stays else weight.numel()
    if _last_options.get(patcher.model, given) != given:
        store.forget(floats)
    _last_options[patcher.model] = given
    # Only the part of a model that fits on the device has lasting copies.
    fitting = min(get_total_memory(patcher.load_device) / (patcher.model_size() + needed), 1)
    return max(int(needed * fitting) - store.bytes_held(floats), 0) + _of_scratch(patcher, blocks)


def _of_scratch(patcher: Any, blocks: Sequence[nn.Module]) -> int:
    """A library GEMM's product, two blocks' weights on their way, and the LoRAs that run beside weights."""
    largest = max(sum(layer.weight.nbytes for _, _, layer in linears.find(block)) for block in blocks)
    patches = (patch[1] for own in patcher.patches.values() for patch in own)
    factors = (x for patch in patches for x in getattr(patch, "weights", ()) if isinstance(x, Tensor))
    return SPARE_BYTES + 2 * largest + sum(x.nbytes for x in factors)


def of_step_cache(patcher: Any, blocks: Sequence[nn.Module], latent: Sequence[int]) -> float:
    """It keeps each block's attention, which is about as wide as most of the block's inputs."""
    from comfy.model_management import get_total_memory

    patch = getattr(patcher.model.diffusion_model, "patch_size", 1)
    tokens = latent[0] * math.prod(latent[2:]) / (patch**2 if isinstance(patch, int) else math.prod(patch))
    widths = ([layer.in_features for _, _, layer in linears.find(block)] for block in blocks)
    needed = (
        tokens
        * sum(map(statistics.mode, filter(None, widths)))
        * patcher.model.get_dtype_inference().itemsize
    )
    return min(needed, USUAL_SHARE * get_total_memory(patcher.load_device))
