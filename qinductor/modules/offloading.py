"""A weight's parts are buffers, which two of diffusers' ways of offloading would leave on the device."""

import importlib
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def offload_with_parameters(model: nn.Module) -> None:
    """Have diffusers move the model's quantized weights wherever it moves its parameters."""
    if _parts(model):
        # Sequential offloading takes buffers along only if the model itself lists a parameter.
        model.register_parameter("has_quantized_buffers", None)
        offload_on_streams()


def offload_on_streams() -> None:
    if "diffusers" in sys.modules:
        _extend_groups()


def _parts(*modules: nn.Module) -> list[Tensor]:
    layers = (layer for module in modules for layer in module.modules())
    return [getattr(layer, name) for layer in layers for name in vars(layer).get("weight_buffers", ())]


@cache
def _extend_groups() -> None:
    """On a stream, a group fetches its modules' parameters and buffers from their pinned copies, but puts
    only the parameters back, and has no hook to change that. Groups without quantized weights are unaffected.
    """
    try:
        group_class = importlib.import_module("diffusers.hooks.group_offloading").ModuleGroup
    except ImportError:  # a release without group offloading
        return
    onload, offload = group_class.onload_, group_class.offload_

    def streamed_parts(group: Any) -> list[Tensor]:
        parts = _parts(*group.modules) if group.cpu_param_dict else []
        if any(part not in group.cpu_param_dict for part in parts):  # a weight was assigned
            group.cpu_param_dict = group._init_cpu_param_dict()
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
