"""What SDNQ's config says about a layer. ``layouts/sdnq.py`` reads the layer's bytes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qinductor.checkpoints.folders import read_json
from qinductor.layouts import Unfit

OLD_PREFIX = "sdnq_dequantizer."
TENSORS = ("scale", "zero_point", "svd_up", "svd_down")
QUANTIZED_SCALES = ("scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")

_FLOAT_ELEMENTS = {"float8_e4m3fn": "e4m3", "fp8": "e4m3", "float8_e5m2": "e5m2", "bool": "uint1"}
_MATMULS = (None, "int8", "float8_e4m3fn", "fp8")


def find_config(path: Path) -> dict[str, Any] | None:
    folder = path if path.is_dir() else path.parent
    for name in (f"{path.stem}.quantization_config.json", "quantization_config.json", "config.json"):
        if (folder / name).is_file():
            config = read_json(folder / name)
            config = config.get("quantization_config", config)
            if isinstance(config, dict) and str(config.get("quant_method")).lower() == "sdnq":
                return config
    return None


def describe(weight: str, tensors: Iterable[str], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings for the weight of this name. Whatever has no specification is refused."""
    old = f"{OLD_PREFIX}scale" in tensors
    if config is None and not old:
        raise Unfit(
            "it looks like SDNQ's, but no quantization_config.json is beside the file. Without that, a "
            "rotated or minifloat weight cannot be told from a plain one"
        )
    if config is None:
        return {"old": True}
    try:
        return {"old": old, **_settings(weight, tensors, config)}
    except (AttributeError, TypeError, re.error) as error:
        raise Unfit(f"SDNQ's config is damaged ({error})") from None


def _settings(weight: str, tensors: Iterable[str], config: Mapping[str, Any]) -> dict[str, Any]:
    exceptions = config.get("modules_quant_config") or {}
    settings = {**config, **next((own for name, own in exceptions.items() if _matches(weight, [name])), {})}
    for name in (
        *filter(settings.get, ("use_codebook", "use_codebook_scale")),
        *set(tensors) & {*QUANTIZED_SCALES},
    ):
        raise Unfit(f"SDNQ's {name} is not supported")
    if (matmul := settings.get("quantized_matmul_dtype")) not in _MATMULS:
        raise Unfit(f"SDNQ's quantized_matmul_dtype {matmul!r} is not supported")

    dtype = settings.get("weights_dtype", "int8")
    own = next(
        (key for key, names in (config.get("modules_dtype_dict") or {}).items() if _matches(weight, names)),
        dtype,
    ).lower()
    if own.startswith("minimum") or own.endswith(("bit", "bits")):
        # A layer that is raised to the bound has integers, and its tensors tell which.
        own = dtype if _bits(dtype) >= _bits(own) else ""
    if own and own not in _FLOAT_ELEMENTS and not re.fullmatch("int[2-8]|uint[1-8]", own):
        raise Unfit(f"SDNQ's weights_dtype {own!r} is not supported")
    return {
        "element": _FLOAT_ELEMENTS.get(own, own),
        "hadamard": settings.get("hadamard_group_size", 256) if settings.get("use_hadamard") else 0,
        "weight_only": _matches(weight, config.get("modules_to_not_use_matmul") or ()),
    }


def _bits(dtype: str) -> int:
    return int(next(iter(re.findall(r"\d+", dtype)), 1))


def _matches(weight: str, names: Iterable[str]) -> bool:
    def matches(name: str) -> bool:
        if name.startswith("."):
            return weight.startswith(name[1:])
        # With a star it is a regular expression, in which the star takes anything and a dot before it a dot.
        pattern = re.sub(r"\.?\*", lambda star: re.escape(star[0][:-1]) + ".*", name)
        return name == weight or name in weight.split(".") or bool("*" in name and re.match(pattern, weight))

    return any(map(matches, names))
