"""What travels along a workflow's MODEL links: a shared model, and one clone's changes to it."""

import copy
from functools import partial

import torch
from torch import nn

from comfy.patcher_extension import CallbacksMP


class Model(nn.Module):
    def __init__(self, diffusion_model):
        super().__init__()
        self.diffusion_model = diffusion_model
        self.loaded_by, self.originals = None, {}

    def get_dtype_inference(self):
        return torch.float32

    def memory_required(self, input_shape, cond_shapes=None):
        return 1000

    def apply_model(self, x, sigma, c_concat, c_crossattn, control, transformer_options):
        return self.diffusion_model(x, sigma, c_crossattn, transformer_options)


class ModelPatcher:
    def __init__(self, model, load_device):
        self.model, self.load_device = model, load_device
        self.model_options = {}
        self.hooks = []  # the kind, key and function of each wrapper and callback
        self.patches = {}  # what a LoRA adds to a layer's weight, by the layer

    def is_dynamic(self):
        return False

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.hooks = copy.deepcopy(self.model_options), list(self.hooks)
        clone.patches = dict(self.patches)
        return clone

    def model_size(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def _add(self, kind, key, function):
        self.hooks.append((kind, key, function))

    def _remove(self, kind, key):
        self.hooks = [hook for hook in self.hooks if hook[:2] != (kind, key)]

    add_wrapper_with_key = add_callback_with_key = _add
    remove_wrappers_with_key = remove_callbacks_with_key = _remove

    def hooks_of(self, kind):
        return [function for own, _, function in self.hooks if own == kind]

    def load(self, in_part):
        """A LoRA is merged into a new parameter or, in a model that does not fit, applied on each call."""
        if self.model.loaded_by is not None:
            self.model.loaded_by.detach()
        self.model.loaded_by = self
        for layer, change in self.patches.items():
            self.model.originals[layer] = layer.weight
            if in_part:
                layer.weight_function = [partial(torch.add, other=change)]
            else:
                layer.weight = nn.Parameter(layer.weight + change, requires_grad=False)

    def detach(self):
        while self.model.originals:
            layer, layer._parameters["weight"] = self.model.originals.popitem()
            layer.weight_function = ()
        self.model.loaded_by = None
        for callback in self.hooks_of(CallbacksMP.ON_DETACH):
            callback(self, True)
