"""A weight's parts are buffers, which accelerate, and diffusers on a stream, would leave on the device."""

import importlib
import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qinductor.modules.placeholder import Placeholder


def _holders(*modules: nn.Module) -> list[Any]:
    return [layer for module in modules for layer in module.modules() if "weight_tie" in vars(layer)]


@cache
def extend_accelerate() -> None:
    """Three of its functions are wrapped, since it has no hooks for them."""
    if importlib.util.find_spec("accelerate") is None:
        return
    hooks: Any = importlib.import_module("accelerate.hooks")
    dispatch: Any = importlib.import_module("accelerate.big_modeling")
    modeling: Any = importlib.import_module("accelerate.utils.modeling")
    init_hook, move = hooks.AlignDevicesHook.init_hook, hooks.set_module_tensor_to_device
    find_tied = dispatch.find_tied_parameters

    def init_with_buffers(hook: Any, module: nn.Module) -> Any:
        if hook.offload and any(layer is module or hook.place_submodules for layer in _holders(module)):
            # With a map of tied parameters, it would ask the weight for its address.
            hook.offload_buffers, hook.tied_params_map = True, None
        return init_hook(hook, module)

    def move_placeholder(
        module: nn.Module, tensor_name: str, device: Any, value: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """accelerate would read the layer's ``weight``, and make a float parameter of that."""
        path, _, attribute = tensor_name.rpartition(".")
        layer: Any = module.get_submodule(path)
        if not isinstance(placeholder := layer._parameters.get(attribute), Placeholder):
            move(module, tensor_name, device, value, *args, **kwargs)
        elif value is None or not value.numel():
            layer._parameters[attribute] = placeholder.on(device)
        else:  # from a float checkpoint
            layer.weight = value.detach()
            for name in (*layer.weight_buffers, attribute):
                move_placeholder(layer, name, device)

    def find_tied_floats(model: nn.Module, **kwargs: Any) -> list[list[str]]:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        groups = find_tied(model, **kwargs)
        return [names for names in groups if not isinstance(parameters[names[0]], Placeholder)]

    hooks.AlignDevicesHook.init_hook = init_with_buffers
    hooks.set_module_tensor_to_device = modeling.set_module_tensor_to_device = move_placeholder
    dispatch.find_tied_parameters = find_tied_floats


@cache
def extend_groups() -> None:
    """On a stream, a group fetches its modules' parameters and buffers from their pinned copies, but puts
    only the parameters back, and has no hook to change that.
    """
    try:
        group_class = importlib.import_module("diffusers.hooks.group_offloading").ModuleGroup
    except ImportError:  # a release without group offloading
        return
    onload, offload = group_class.onload_, group_class.offload_

    def streamed_parts(group: Any) -> list[Tensor]:
        layers = _holders(*group.modules) if group.cpu_param_dict else []
        parts = [getattr(layer, name) for layer in layers for name in layer.weight_buffers]
        copies = group.cpu_param_dict
        if any(part not in copies for part in parts) or not all(
            copies[layer._parameters["weight"]].is_current(layer.weight_tie) for layer in layers
        ):
            group.cpu_param_dict = group._init_cpu_param_dict()  # a weight has changed
        return parts

    def onload_(group: Any) -> None:
        streamed_parts(group)
        onload(group)

    def offload_(group: Any) -> None:
        parts = streamed_parts(group)
        offload(group)
        for part in parts:
            part.data = group.cpu_param_dict[part]

    group_class.onload_, group_class.offload_ = map(torch.compiler.disable, (onload_, offload_))
