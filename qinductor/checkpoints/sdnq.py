"""What SDNQ's config says about a layer. ``layouts/sdnq.py`` reads the layer's bytes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from qinductor.checkpoints.folders import read_json
from qinductor.layouts import UnsupportedLayout

OLD_PREFIX = "sdnq_dequantizer."
TENSORS = ("scale", "zero_point", "svd_up", "svd_down")
QUANTIZED_SCALES = ("scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")

_FLOAT_ELEMENTS = {"float8_e4m3fn": "e4m3", "fp8": "e4m3", "float8_e5m2": "e5m2", "bool": "uint1"}
_MATMULS = (None, "int8", "float8_e4m3fn", "fp8")


class _ByLayer:
    """A config's lists of layers, each with a value. A config may name every layer, so they are indexed."""

    def __init__(self, lists: Iterable[tuple[Iterable[str], Any]]) -> None:
        self._values: list[Any] = []
        self._exact: dict[str, int] = {}
        self._patterns: list[tuple[re.Pattern[str], int]] = []
        for place, (names, value) in enumerate(lists):
            self._values.append(value)
            for name in names:
                self._exact.setdefault(name, place)
                if name.startswith("."):
                    self._patterns.append((re.compile(re.escape(name[1:])), place))
                elif "*" in name:
                    # A regular expression, in which the star takes anything and a dot before it a dot.
                    pattern = re.sub(r"\.?\*", lambda star: re.escape(star[0][:-1]) + ".*", name)
                    self._patterns.append((re.compile(pattern), place))

    def get(self, weight: str, default: Any) -> Any:
        """The value of the first list that has the weight."""
        places = [self._exact[name] for name in (weight, *weight.split(".")) if name in self._exact]
        places += [place for pattern, place in self._patterns if pattern.match(weight)]
        return self._values[min(places)] if places else default


@dataclass
class Config:
    settings: Mapping[str, Any]

    @cached_property
    def exceptions(self) -> _ByLayer:
        return _ByLayer(
            ([name], own) for name, own in (self.settings.get("modules_quant_config") or {}).items()
        )

    @cached_property
    def dtypes(self) -> _ByLayer:
        return _ByLayer(
            (names, key) for key, names in (self.settings.get("modules_dtype_dict") or {}).items()
        )

    @cached_property
    def weight_only(self) -> _ByLayer:
        return _ByLayer([(self.settings.get("modules_to_not_use_matmul") or (), True)])


def find_config(path: Path) -> Config | None:
    folder = path if path.is_dir() else path.parent
    for name in (f"{path.stem}.quantization_config.json", "quantization_config.json", "config.json"):
        if (folder / name).is_file():
            config = read_json(folder / name)
            config = config.get("quantization_config", config)
            if isinstance(config, dict) and str(config.get("quant_method")).lower() == "sdnq":
                return Config(config)
    return None


def describe(weight: str, tensors: Iterable[str], config: Config | None) -> dict[str, Any]:
    """The settings for the weight of this name. Whatever has no specification is refused."""
    old = f"{OLD_PREFIX}scale" in tensors
    if config is None and not old:
        raise UnsupportedLayout(
            "it looks like SDNQ's, but no quantization_config.json is beside the file. Without that, a "
            "rotated or minifloat weight cannot be told from a plain one"
        )
    if config is None:
        return {"old": True}
    try:
        return {"old": old, **_settings(weight, tensors, config)}
    except (AttributeError, TypeError, re.error) as error:
        raise UnsupportedLayout(f"SDNQ's config is damaged ({error})") from None


def _settings(weight: str, tensors: Iterable[str], config: Config) -> dict[str, Any]:
    settings = {**config.settings, **config.exceptions.get(weight, {})}
    for name in (
        *filter(settings.get, ("use_codebook", "use_codebook_scale")),
        *set(tensors) & {*QUANTIZED_SCALES},
    ):
        raise UnsupportedLayout(f"SDNQ's {name} is not supported")
    if (matmul := settings.get("quantized_matmul_dtype")) not in _MATMULS:
        raise UnsupportedLayout(f"SDNQ's quantized_matmul_dtype {matmul!r} is not supported")

    dtype = settings.get("weights_dtype", "int8")
    own = config.dtypes.get(weight, dtype).lower()
    if own.startswith("minimum") or own.endswith(("bit", "bits")):
        # A layer that is raised to the bound has integers, and its tensors tell which.
        own = dtype if _bits(dtype) >= _bits(own) else ""
    if own and own not in _FLOAT_ELEMENTS and not re.fullmatch("int[2-8]|uint[1-8]", own):
        raise UnsupportedLayout(f"SDNQ's weights_dtype {own!r} is not supported")
    return {
        "element": _FLOAT_ELEMENTS.get(own, own),
        "hadamard": settings.get("hadamard_group_size", 256) if settings.get("use_hadamard") else 0,
        "weight_only": config.weight_only.get(weight, False),
    }


def _bits(dtype: str) -> int:
    return int(next(iter(re.findall(r"\d+", dtype)), 1))
