"""ComfyUI's dynamic VRAM on a CPU. Its own code fetches and patches, and only the allocator is ours."""

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import pytest
import torch
from comfy.cli_args import args
from comfy.memory_management import vram_aligned_size


class Pages:
    """The first half of the modules find a place."""

    def __init__(self, count):
        self.count, self.placed, self.pinned, self.patched = count, {}, set(), 0

    def fault(self, place):
        number, size = place
        if number >= self.count // 2:
            return None
        self.placed.setdefault(place, torch.empty(size, dtype=torch.uint8))
        self.pinned.add(place)
        return place


def page(monkeypatch, patcher, blocks):
    """Set the blocks' modules up as a dynamic patcher does when it loads."""
    if torch.cuda.is_available():
        pytest.skip("these pages are in host memory; on a GPU, comfyui_dynamic.py tests the real allocator")
    named = {module: name for name, module in patcher.model.named_modules()}
    modules = [x for block in blocks for x in block.modules() if getattr(x, "weight", None) is not None]
    modules = [module for module in modules if hasattr(module, "comfy_cast_weights")]
    pages = Pages(len(modules))

    class Patch(comfy.model_patcher.LowVramPatch):
        _pin_state = None

        def __call__(self, weight):
            pages.patched += 1
            return super().__call__(weight)

    for number, module in enumerate(modules):
        key, size = (
            f"{named[module]}.weight",
            vram_aligned_size([module.weight, getattr(module, "bias", None)]),
        )
        vars(module).update(comfy_cast_weights=True, seed_key=key, _pin_state=None, _v_signature=None)
        vars(module).update(_v=(number, size), weight_function=[], bias_function=[])
        module.weight_lowvram_function = Patch(key, patcher.patches) if key in patcher.patches else None
    for owner, name, value in (
        (args, "disable_pinned_memory", True),
        (comfy.model_management, "load_models_gpu", lambda *_, **__: None),
        (comfy.model_management, "get_offload_stream", lambda device: None),
        (comfy_aimdo.model_vbar, "vbar_fault", pages.fault),
        (comfy_aimdo.model_vbar, "vbar_unpin", pages.pinned.remove),
        (comfy_aimdo.model_vbar, "vbar_signature_compare", lambda new, old: new is not None and new == old),
        (comfy_aimdo.torch, "aimdo_to_tensor", lambda place, device: pages.placed[place]),
    ):
        monkeypatch.setattr(owner, name, value)
    return pages


def page_own_layers(monkeypatch):
    """On a CPU, ComfyUI's own linear layers would pass over their pages and patches."""
    cast = comfy.ops.cast_bias_weight

    @torch.compiler.disable
    def cast_as_on_a_gpu(module, input=None, **kwargs):
        if not (hasattr(module, "_prefetch") and hasattr(module, "in_features")):
            return cast(module, input, **kwargs)
        dtype = input.dtype
        tensors = comfy.ops.resolve_cast_module_with_vbar(module, dtype, input.device, dtype, None, False)
        return *tensors, (None, None, None)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_as_on_a_gpu)
