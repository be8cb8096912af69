"""``quantize_``, and the choice of layers that ``load_`` and ``convert`` share with it."""

import math
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qinductor import hardware, layouts, reporting
from qinductor.layouts.filed import FLOATS
from qinductor.layouts.slices import Matrix
from qinductor.layouts.weight import QuantizedWeight, filter_order
from qinductor.modules import holder, offloading
from qinductor.modules.slots import Slot, slots_of
from qinductor.options import Options, matches

Model = TypeVar("Model", bound=nn.Module)
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d

_OPTIONS = (
    "scheme",
    "rotate",
    "activations",
    "skip",
    "min_features",
    "conv",
    "strict",
    "stochastic_rounding",
)
# ComfyUI tells a model's sizes from the shapes of these, which a packed or padded layout would change.
_MEASURED = ("*.img_in", "*.txt_in", "*.vector_in", "*.x_embedder", "*.context_embedder", "*.text_embedder")


@dataclass(frozen=True)
class Quantizer:
    options: Options
    seed: int = 0

    @classmethod
    def read(cls, given: Mapping[str, Any], *, others: Sequence[str] = ()) -> "Quantizer":
        """``others`` are the caller's own options, for the error message."""
        for key in given.keys() - _OPTIONS:
            raise ValueError(
                f"qinductor: unknown option {key!r}. The options here are {', '.join([*_OPTIONS, *others])}; "
                "those that steer compiling go to torch.compile."
            )
        given = dict(given)
        seed = given.pop("stochastic_rounding", 0)
        if not isinstance(seed, int) or seed < 0:
            raise ValueError(
                f"qinductor: stochastic_rounding={seed!r}: must be a seed, or 0 for nearest rounding"
            )
        # That variable turns the backend off, and would have every other option ignored.
        environ = {name: value for name, value in os.environ.items() if name != "QINDUCTOR_DISABLE"}
        return cls(Options.read(given, environ), seed)

    def layout_for(
        self, layer: str, n: int, k: int, device: torch.device, conv: Convolution | None = None
    ) -> layouts.Layout:
        """For ``n`` outputs of ``k`` inputs a tap. Raises ``Unfit``, with the reason, to stay in float."""
        options, target = self.options, hardware.target_of(device)
        scheme = target.auto_scheme if options.scheme == "auto" else options.scheme
        if scheme == "none":
            raise layouts.Unfit(f"the scheme is 'none' on {target.name}")
        if why := options.why_float(layer, *(_fans(conv) if conv else (n, k)), conv=bool(conv)):
            raise layouts.Unfit(why)
        # The input of a transposed convolution stays in float, so rotating would only slow its decoding.
        rotate = options.rotate and not (conv and conv.transposed)
        layout = layouts.named(scheme).fitted(k, target, rotate=rotate)
        if not layout.is_plain and any(matches(glob, layer) for glob in _MEASURED):
            raise layouts.Unfit("ComfyUI measures the model by this weight")
        return layout

    def plan(
        self, slots: Mapping[str, Slot], devices: Mapping[str, torch.device]
    ) -> dict[str, layouts.Layout]:
        """The layout for each weight that is to be quantized, of those whose ``devices`` are given."""
        if self.options.scheme == "none":
            return {}
        ties: dict[int, dict[str, Slot]] = {}
        for name, slot in slots.items():
            ties.setdefault(slot.tie, {})[name] = slot
        planned, reasons = {}, []
        for name, device in devices.items():
            if self.order_of(slots[name]):
                try:
                    planned[name] = self._layout_for_all(ties[slots[name].tie], device)
                except layouts.Unfit as unfit:
                    reasons.append(str(unfit))
        if not planned:
            why = "; ".join(dict.fromkeys(reasons)) or "there is no float linear layer"
            if not self.options.conv and any(isinstance(slot.module, Convolution) for slot in slots.values()):
                why += "; the option `conv` would take convolutions"
            reporting.warn_now(f"no layer is quantized ({why})", strict=self.options.strict)
        self.check_skips(slots)
        return planned

    def _layout_for_all(self, tied: Mapping[str, Slot], device: torch.device) -> layouts.Layout:
        order, *others = {self.order_of(slot) for slot in tied.values()}
        if others or not order:
            raise layouts.Unfit("the weight is tied to a layer of another kind")
        found = []
        for name, slot in tied.items():
            conv = slot.module if isinstance(slot.module, Convolution) else None
            n, k = slot.shape[order[0]], slot.shape[order[-1]]
            found.append(self.layout_for(layer_of(name), n, k, device, conv))
        return found[0]

    def order_of(self, slot: Slot) -> tuple[int, ...] | None:
        """The ``order`` of a weight of a kind that is to be quantized."""
        wanted = slot.attribute == "weight" and (
            self.options.conv or not isinstance(slot.module, Convolution)
        )
        order = weight_order(slot.module)
        return order if wanted and order and len(order) == len(slot.shape) else None

    def check_skips(self, names: Collection[str]) -> None:
        for glob in self.options.own_skips:
            if not any(matches(glob, name) for name in names):
                reporting.warn_now(f"{glob!r} in skip matches no layer")

    def quantize(
        self, name: str, matrix: Matrix, layout: layouts.Layout, device: torch.device
    ) -> QuantizedWeight:
        """Each weight has noise of its own."""
        weight = QuantizedWeight.of(
            matrix, layout, device, self.seed and self.seed + zlib.crc32(name.encode())
        )
        return replace(weight, activations=self.options.activations)

    def quantize_weight(
        self, name: str, module: nn.Module, weight: Tensor, layout: layouts.Layout
    ) -> QuantizedWeight:
        order = weight_order(module) or (0, 1)
        stored = self.quantize(name, weight.detach().permute(order).flatten(1), layout, weight.device)
        return replace(stored, shape=tuple(weight.shape), order=order)


def layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def weight_order(module: nn.Module) -> tuple[int, ...] | None:
    """The order of dimensions that puts a layer's outputs first and its inputs last.

    GPT-2's ``Conv1D`` is a linear layer.
    """
    if isinstance(module, Convolution):
        return filter_order(len(module.kernel_size), transposed=module.transposed)
    if isinstance(module, nn.Linear):
        return 0, 1
    return (1, 0) if type(module).__name__.endswith("Conv1D") and hasattr(module, "nf") else None


def _fans(conv: Convolution) -> tuple[int, int]:
    taps = math.prod(conv.kernel_size)
    return conv.in_channels // conv.groups * taps, conv.out_channels // conv.groups * taps


def refuse_scattered(model: nn.Module) -> None:
    """Offloading hooks keep the weights elsewhere, and would put them back over ours."""
    if any(map(holder.is_sharded, model.parameters())):
        raise reporting.QinductorError(f"qinductor: the model has DTensors. {holder.NOT_SHARDED}")
    for module in model.modules():
        hook = vars(module).get("_hf_hook")
        accelerate = any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))
        if accelerate or "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                "qinductor: the model is offloaded. Load or quantize it first, and offload it then."
            )


def quantize_(model: Model, **options: Any) -> Model:
    """Quantize the weights of linear layers, and with ``conv`` of convolutions, a layer at a time.

    Returns the model, which runs eagerly as well as compiled. ``docs/checkpoints.md`` lists the options.
    """
    quantizer, slots = Quantizer.read(options), slots_of(model)
    refuse_scattered(model)
    devices = {
        name: slot.device
        for name, slot in slots.items()
        if type(slot.value) is nn.Parameter and slot.dtype in FLOATS
    }
    for name, device in devices.items():
        if device.type == "meta" and quantizer.order_of(slots[name]):
            raise ValueError(f"qinductor: {name} is on the meta device. Use load_ with a scheme.")
    done: dict[int, QuantizedWeight] = {}
    for name, layout in quantizer.plan(slots, devices).items():
        slot = slots[name]
        if slot.tie not in done:
            done[slot.tie] = quantizer.quantize_weight(
                name, slot.module, slot.module.get_parameter("weight"), layout
            )
        holder.hold(slot.module, done[slot.tie], slot.dtype)
    offloading.offload_with_parameters(model)
    return model
