"""Which values a quantized weight's scales may have."""

import torch
from torch import Tensor

from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.weight import QuantizedWeight

# These may be zero, as for a row of zeros. The other parts, such as offsets and `smoothing`, have a sign.
_MAGNITUDES = ("scales", "group_scales", "input_scale")
_NOUNS = {
    "scales": "scale",
    "group_scales": "group scale",
    "input_scale": "input scale",
    "smoothing": "pre_quant_scale",
    "offsets": "offset",
    "table": "level",
}


def check(weight: QuantizedWeight) -> None:
    """Raise ``UnsupportedLayout`` for a scale or the like that no quantizer gives a finite weight."""
    for values in weight.layout.numbers_among_codes(weight.parts):
        _check_range(values, _NOUNS["group_scales"], has_sign=True)
    for name, part in weight.parts.items():
        if name != "codes" and not part.is_meta:
            noun = _NOUNS.get(name, "low-rank factor")
            _check_range(_values(weight, name), noun, has_sign=name not in _MAGNITUDES)


def _check_range(values: Tensor, noun: str, *, has_sign: bool) -> None:
    if values.is_meta or not values.numel():
        return
    least, most = (bound.item() for bound in values.aminmax())
    if not ((has_sign or least >= 0) and -torch.inf < least and most < torch.inf):
        kind = "NaN" if least != least else "infinite" if torch.inf in (-least, most) else "negative"
        raise UnsupportedLayout(f"one of its {noun} values is {kind}")


def _values(weight: QuantizedWeight, name: str) -> Tensor:
    part, scales = weight.parts[name], weight.parts["scales"]
    if part.dtype != torch.uint8:
        return part
    if not scales.is_meta and not scales.any():
        return scales  # for a weight of zeros, ComfyUI's nvfp4 has 0 / 0 below a scale of 0
    dtype = torch.float8_e4m3fn if weight.layout.group_scale == "e4m3" else torch.float8_e8m0fnu
    return part.cpu().view(dtype).bfloat16()
