"""Layers whose weights may be quantized, or patched anew on each call."""

from types import SimpleNamespace

import torch
from torch import nn


class QuantizedTensor(torch.Tensor):
    """It has the shape and dtype of the float weight, and holds the tensors of its file.

    It has no decoder, and is given its ``values``. Any op on it fails, so none can pass for a float weight's.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, tensors, params, values):
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=values.device)
        self._tensors, self.params, self._values = tensors, SimpleNamespace(**params), values
        return self

    @classmethod
    def __torch_dispatch__(cls, op, *_):
        raise NotImplementedError(op)

    @property
    def nbytes(self):
        return self._tensors["weight"].nbytes

    def state_dict(self, prefix):
        return {prefix + name.removeprefix("weight"): x for name, x in self._tensors.items()}

    def dequantize(self):
        return self._values


class Linear(nn.Linear):
    weight_function = bias_function = ()

    def forward(self, input):
        weight, bias = cast_bias_weight(self, dtype=input.dtype, device=input.device, bias_dtype=input.dtype)
        return nn.functional.linear(input, _decoded(weight), bias)


def cast_bias_weight(layer, *, dtype, device, bias_dtype):
    """A quantized weight stays so, unless it has to be patched."""
    weight = layer.weight
    if layer.weight_function or not isinstance(weight, QuantizedTensor):
        weight = _decoded(weight).to(device, dtype)
    for patch in layer.weight_function:
        weight = patch(weight)
    return weight, None if layer.bias is None else layer.bias.to(device, bias_dtype)


def _decoded(weight):
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
