"""The options that ``quantize_``, ``load_`` and ``convert`` share, and the layout that they give a layer."""

import math
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qinductor import hardware, layouts, reporting
from qinductor.layouts.slices import Matrix
from qinductor.layouts.weight import QuantizedWeight, filter_order
from qinductor.modules import banks
from qinductor.modules.slots import Slot
from qinductor.options import Options, matches
from qinductor.plans import FLOAT, IN_FLOAT, unmatched_warning

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d

_OPTIONS = ("scheme", "plan", "rotate", "activations", "skip", "min_features", "conv", "strict")
# ComfyUI tells a model's sizes from the shapes of these, which a packed or padded layout would change.
_MEASURED = ("*.img_in", "*.txt_in", "*.vector_in", "*.x_embedder", "*.context_embedder", "*.text_embedder")


@dataclass(frozen=True)
class Quantizer:
    options: Options
    seed: int = 0
    given: frozenset[str] = frozenset()  # the options of the call itself, without the environment's

    @classmethod
    def read(cls, given: Mapping[str, Any], *, others: Sequence[str] = ()) -> "Quantizer":
        """``others`` are the caller's own options, for the error message."""
        given, names = dict(given), frozenset(given)
        seed = given.pop("stochastic_rounding", 0)
        for key in given.keys() - _OPTIONS:
            known = ", ".join([*_OPTIONS, "stochastic_rounding", *others])
            raise ValueError(
                f"qinductor: unknown option {key!r}. The options here are {known}; "
                "those that steer compiling go to torch.compile."
            )
        if not isinstance(seed, int) or seed < 0:
            raise ValueError(
                f"qinductor: stochastic_rounding={seed!r}: must be a seed, or 0 for nearest rounding"
            )
        # That variable turns the backend off, and would have every other option ignored.
        environ = {name: value for name, value in os.environ.items() if name != "QINDUCTOR_DISABLE"}
        return cls(Options.read(given, environ), seed, names)

    @property
    def has_scheme(self) -> bool:
        return self.options.scheme != "none" or self.options.plan is not None

    def as_json(self) -> dict[str, Any]:
        """The options that were given."""
        values = {"stochastic_rounding": self.seed, **vars(self.options), "skip": [*self.options.skip]}
        values["plan"] = self.options.plan and self.options.plan.to_dict()
        return {name: values[name] for name in sorted(self.given)}

    def layout_for(
        self,
        layer: str,
        n: int,
        k: int,
        device: torch.device,
        conv: Convolution | None = None,
        experts: int = 1,
    ) -> layouts.Layout:
        """For ``n`` outputs of ``k`` inputs a tap. ``UnsupportedLayout`` says why it stays in float."""
        options, target = self.options, hardware.target_of(device)
        if (planned := options.planned(layer)) == FLOAT:
            raise layouts.UnsupportedLayout(IN_FLOAT)
        scheme = planned or target.resolve(options.scheme, conv=conv is not None)
        if scheme == "none":
            raise layouts.UnsupportedLayout(reporting.Intended(f"the scheme is 'none' on {target.name}"))
        if why := options.why_float(
            layer,
            *(_fans(conv) if conv else (n * experts, k * experts)),
            conv=bool(conv),
            planned=bool(planned),
        ):
            raise layouts.UnsupportedLayout(why)
        # The input of a transposed convolution stays in float, so rotating would only slow its decoding.
        rotate = options.rotate and not (conv and conv.transposed)
        layout = layouts.named(scheme).fitted(k, target, rotate=rotate)
        if experts > 1 and n % layout.rows_together:
            raise layouts.UnsupportedLayout(
                f"an expert's {n} outputs do not fill the blocks of {layout.name}"
            )
        if not (layout.is_plain or planned) and any(matches(glob, layer) for glob in _MEASURED):
            raise layouts.UnsupportedLayout(reporting.Intended("ComfyUI measures the model by this weight"))
        return layout

    def order_of(self, slot: Slot) -> tuple[int, ...] | None:
        """The ``order`` of a weight of a kind that is to be quantized."""
        wanted = self.options.conv or not isinstance(slot.layer, Convolution)
        order = slot.bank_order or weight_order(slot.layer)
        return order if wanted and order and len(order) == len(slot.shape) else None

    def check_options(
        self,
        layers: Collection[str],
        new: Collection[layouts.Layout],
        *,
        has_convolutions: bool = False,
        has_stored: bool = True,
    ) -> None:
        """Warn of each option without effect, given the float ``layers`` and their ``new`` layouts."""
        options, default = self.options, Options()
        if not self.has_scheme:
            for name in ("rotate", "min_features", "conv", "skip"):
                if name in self.given and getattr(options, name) not in (getattr(default, name), ()):
                    self.warn_unused(name, "there is no `scheme` to quantize with")
            if self.seed:
                self.warn_unused("stochastic_rounding", "there is no `scheme` to quantize with")
            if "activations" in self.given and options.activations == "float" and not has_stored:
                self.warn_unused("activations", "no layer is quantized")
            return
        if options.plan and (entries := options.plan.unmatched(layers)):
            reporting.warn_now(unmatched_warning(entries), strict=options.strict)
        for glob in options.own_skips:
            if not any(matches(glob, layer) for layer in layers):
                reporting.warn_now(
                    f"{glob!r} in skip matches no layer that could be quantized", strict=options.strict
                )
        if not new:
            return
        if "conv" in self.given and options.conv and not has_convolutions:
            self.warn_unused("conv", "no convolution is quantized")
        if "rotate" in self.given and options.rotate != any(layout.rotation > 1 for layout in new):
            how = "rotates none of these layers" if options.rotate else "is always rotated"
            self.warn_unused("rotate", f"{next(iter(new)).name!r} {how}")

    def warn_unused(self, option: str, why: str) -> None:
        reporting.warn_now(f"the option `{option}` has no effect: {why}", strict=self.options.strict)

    def quantize(
        self, name: str, matrix: Matrix, layout: layouts.Layout, device: torch.device
    ) -> QuantizedWeight:
        """Each weight has noise of its own."""
        seed = self.seed and self.seed + zlib.crc32(name.encode())
        return replace(QuantizedWeight.of(matrix, layout, device, seed), activations=self.options.activations)


def layer_of(name: str) -> str:
    """A matrix that is not a layer's ``weight`` goes by its own name."""
    name = banks.float_name(name)
    layer, _, attribute = name.rpartition(".")
    return layer if attribute == "weight" else name


def weight_order(module: nn.Module | None) -> tuple[int, ...] | None:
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
