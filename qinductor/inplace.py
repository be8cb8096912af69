"""``quantize_``, and the choice of layers that ``load_`` and ``convert`` share with it."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from qinductor import hardware, layouts, reporting
from qinductor.layouts.filed import FLOATS
from qinductor.layouts.slices import Matrix
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules import holder
from qinductor.options import Options, matches

Model = TypeVar("Model", bound=nn.Module)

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

    def layout_for(self, layer: str, n: int, k: int, device: torch.device) -> layouts.Layout:
        """Raises ``Unfit``, with the reason, for a layer that stays in float."""
        options, target = self.options, hardware.target_of(device)
        scheme = target.auto_scheme if options.scheme == "auto" else options.scheme
        if (
            why := f"the scheme is 'none' on {target.name}"
            if scheme == "none"
            else options.why_float(layer, n, k)
        ):
            raise layouts.Unfit(why)
        layout = layouts.named(scheme).fitted(k, target, rotate=options.rotate)
        if not layout.is_plain and not options.own_skips and any(matches(glob, layer) for glob in _MEASURED):
            raise layouts.Unfit("ComfyUI measures the model by this weight")
        return layout

    def quantize(
        self, layer: str, matrix: Matrix, layout: layouts.Layout, device: torch.device
    ) -> QuantizedWeight:
        """Each layer has noise of its own."""
        weight = QuantizedWeight.of(
            matrix, layout, device, self.seed and self.seed + zlib.crc32(layer.encode())
        )
        return replace(weight, activations=self.options.activations)

    def replace_weight(self, owners: Mapping[str, nn.Module]) -> None:
        """Quantize the one weight that these modules have, given by their names."""
        name, module = next(iter(owners.items()))
        weight: Any = module.weight
        if type(weight) is not nn.Parameter or weight.dtype not in FLOATS:
            raise layouts.Unfit("the weight is not a plain float parameter")
        orders = set(map(matrix_order, owners.values()))
        if len(orders) > 1 or not (order := orders.pop()):
            raise layouts.Unfit("the weight is tied to a layer of another kind")
        matrix = weight.detach().permute(order)
        layout, *_ = [self.layout_for(name, len(matrix), matrix.shape[1], weight.device) for name in owners]
        stored = replace(
            self.quantize(name, matrix, layout, weight.device), shape=tuple(weight.shape), order=order
        )
        for module in owners.values():
            holder.hold(module, stored, weight.dtype)


def matrix_order(module: nn.Module) -> tuple[int, int] | None:
    """The order of dimensions that makes a linear layer's weight ``[N, K]``. GPT-2's ``Conv1D`` is one."""
    if isinstance(module, nn.Linear):
        return 0, 1
    return (1, 0) if type(module).__name__ == "Conv1D" and hasattr(module, "nf") else None


def linear_layers(model: nn.Module) -> list[dict[str, nn.Module]]:
    """For each float weight of a linear layer, all the modules that have it, by name."""
    owners: dict[int, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            is_weight = parameter is module._parameters.get("weight")
            owners.setdefault(id(parameter), {})[plain_name(name)] = module if is_weight else nn.Module()
    return [
        dict(sorted(group.items(), key=lambda item: not matrix_order(item[1])))
        for group in owners.values()
        if any(map(matrix_order, group.values()))
    ]


def plain_name(name: str) -> str:
    """A name without the wrappers of ``torch.compile``."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


def quantize_(model: Model, **options: Any) -> Model:
    """Replace the float weights of linear layers with quantized ones, a layer at a time. Returns the model.

    It then runs eagerly as well as compiled. ``docs/checkpoints.md`` lists the options.
    """
    quantizer, layers = Quantizer.read(options), linear_layers(model)
    for name, module in (owner for owners in layers for owner in owners.items()):
        if matrix_order(module) and module.weight.is_meta:
            raise ValueError(
                f"qinductor: {name or 'the layer'} is on the meta device. Use load_ with a scheme."
            )
    reasons, quantized = [], 0
    for owners in layers:
        try:
            quantizer.replace_weight(owners)
            quantized += 1
        except layouts.Unfit as unfit:
            reasons.append(str(unfit))
    if not quantized and quantizer.options.scheme != "none":
        why = "; ".join(dict.fromkeys(reasons)) or "there is no float linear layer"
        reporting.warn_now(f"quantize_ quantized no layer ({why})", strict=quantizer.options.strict)
    for glob in quantizer.options.own_skips:
        if not any(matches(glob, plain_name(name)) for name, _ in model.named_modules()):
            reporting.warn_now(f"{glob!r} in skip matches no layer", strict=False)
    return model
