"""Add to a float model's results the errors that quantizing some of its layers would give."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qinductor.inplace.quantizer import layer_of, weight_order
from qinductor.layouts import Layout
from qinductor.layouts.weight import as_matrix
from qinductor.modules.slots import plain_name, slots_of
from qinductor.ops import fused
from qinductor.options import Options
from qinductor.quality import roundings

# A layout for a linear layer or a bank, and the option's value for attention.
Settings = Mapping[str, Layout | str]
# An error this far below its layer's output is still small, and stands clear of the rounding of 16 bits.
_CLEAR = 10 ** (-20 / 10)
_CACHED_BYTES = 2 << 30


@dataclass
class Energy:
    """Sums of squares, over a layer's calls."""

    signal: Any = 0.0
    noise: Any = 0.0
    added: Any = 0.0  # the noise as it was passed on


class Simulation(TorchFunctionMode):
    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.seen: list[tuple[str, str, torch.Size]] = []  # the name, kind and input shape of each call
        self.device: torch.device | None = None  # on which the layers run
        self.unrounded: Collection[str] | None = None  # layers whose input stays in float. None: of few rows
        self._names = {module: plain_name(name) for name, module in model.named_modules()}
        banks = {
            name: slot for name, slot in slots_of(model).items() if slot.bank_order and not slot.is_quantized
        }
        self._banks = {id(slot.value): (layer_of(name), slot.bank_order) for name, slot in banks.items()}
        self._owners = {  # of the weights, which another module may multiply by
            id(module._parameters["weight"]): module
            for module in self._names
            if isinstance(module, nn.Linear) and module._parameters.get("weight") is not None
        }
        self._stack: list[nn.Module] = []
        self._settings: Settings = {}
        self._gain: float | None = 1.0
        self._energies: dict[str, Energy] = {}
        self._cache: dict[Hashable, Tensor] = {}
        self._cached_bytes = 0

    @contextmanager
    def attached(self) -> Iterator["Simulation"]:
        with ExitStack() as stack:
            for module in self._names:
                stack.enter_context(module.register_forward_pre_hook(lambda own, _: self._stack.append(own)))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield self

    def _leave(self, *_: Any) -> None:
        self._stack.pop()

    @contextmanager
    def quantizing(self, settings: Settings, gain: float | None = 1.0) -> Iterator[dict[str, Energy]]:
        """Errors are passed on times ``gain``. None raises them to where 16-bit floats cannot hide them."""
        self._settings, self._gain, self._energies, self.seen = settings, gain, defaultdict(Energy), []
        with self:
            yield self._energies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and id(args[0]) in self._banks and func in (Tensor.transpose, Tensor.__getitem__):
            return func(self._bank(args[0]), *args[1:], **kwargs)
        if len(args) > 1 and id(args[1]) in self._banks:
            return func(args[0], self._bank(args[1]), *args[2:], **kwargs)
        result = func(*args, **kwargs)
        module = self._stack[-1] if self._stack else self.model
        if func is F.scaled_dot_product_attention:
            name = f"{self._names[module]}.attention".lstrip(".")
            self.seen.append((name, "attention", result.shape))
            if isinstance(kind := self._settings.get(name), str):
                rounded = roundings.attention(kind, self.options, *args, **kwargs)
                return result if rounded is None else self._with(name, result, rounded - result)
        elif func in (F.linear, torch.addmm) and len(args) > 1 + (func is torch.addmm):
            x, weight = args[:2] if func is F.linear else (args[1], args[2].T)
            layer = module if weight_order(module) else self._owners.get(id(weight))
            if layer is None or len(weight_order(layer) or ()) != 2:
                return result
            self.seen.append((name := self._names[layer], "linear", x.shape))
            self.device = x.device
            if isinstance(layout := self._settings.get(name), Layout) and result.numel():
                return self._with(name, result, self._error(name, layout, x, weight))
        return result

    def _error(self, name: str, layout: Layout, x: Tensor, weight: Tensor) -> Tensor:
        """As a sum of two small products, so that it keeps its precision in 16 bits."""
        dtype = torch.float32 if x.dtype.itemsize > 2 else torch.bfloat16
        with torch.autocast(x.device.type, enabled=False):
            is_few = math.prod(x.shape[:-1]) <= fused.FEW_ROWS
            stays = is_few if self.unrounded is None else name in self.unrounded
            of_inputs, of_weights = (None, None) if stays else roundings.layouts_for(layout, x, self.options)
            error = F.linear(x.to(dtype), self._weight_error(name, weight, layout, of_weights).to(dtype))
            if of_inputs:
                rows = x.reshape(-1, x.shape[-1])
                error += F.linear(
                    (roundings.rounded(rows, of_inputs) - rows).to(dtype), weight.to(dtype)
                ).view_as(error)
            return error

    def _weight_error(self, name: str, matrix: Tensor, *layouts: Layout | None) -> Tensor:
        """A CPU takes longer to quantize a weight than to multiply by it, and has the memory to keep some."""
        if (error := self._cache.get(key := (name, layouts))) is None:
            values = matrix
            for layout in filter(None, layouts):
                values = roundings.rounded(values, layout)
            error = (values - matrix).bfloat16()
            if error.is_cpu and self._cached_bytes < _CACHED_BYTES:
                self._cache[key], self._cached_bytes = error, self._cached_bytes + error.nbytes
        return error

    def _bank(self, bank: Tensor) -> Tensor:
        """Its inputs are out of reach. In eight bits they err as the weights do, which so count twice."""
        name, order = self._banks[id(bank)]
        self.seen.append((name, "bank", bank.shape))
        if not isinstance(layout := self._settings.get(name), Layout) or order is None:
            return bank
        error = self._weight_error(name, as_matrix(bank, order, bank=True), layout)
        twice = layout.codes.bits == 8 and self.options.activations != "float"
        return self._with(
            name, bank, error.view(bank.permute(order).shape).permute(order) * (1 + twice) ** 0.5
        )

    def _with(self, name: str, result: Tensor, error: Tensor) -> Tensor:
        signal, noise = (
            torch.linalg.vector_norm(x, dtype=torch.float32).double() ** 2 for x in (result, error)
        )
        gain: Any = self._gain
        if gain is None:
            is_narrow = result.dtype.itemsize < 4
            gain = (_CLEAR * signal / noise).nan_to_num(1, 1).clamp(min=1).sqrt() if is_narrow else 1
        energy = self._energies[name]
        energy.signal, energy.noise, energy.added = (
            energy.signal + signal,
            energy.noise + noise,
            energy.added + gain**2 * noise,
        )
        return result + (gain * error).to(result.dtype)
