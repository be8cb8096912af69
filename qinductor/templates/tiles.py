"""The GEMM's tile, and the option and environment variables that pin it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import torch

from qinductor import reporting


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    group_size_m: int = 8
    num_warps: int = 4
    num_stages: int = 3

    def __str__(self) -> str:
        return "{}x{}x{} group={} warps={} stages={}".format(*astuple(self))


# The least and greatest value of each field, and whether Triton needs a power of two.
LIMITS = {
    "block_m": (16, 512, True),
    "block_n": (16, 512, True),
    "block_k": (32, 512, True),  # 8-bit matrix instructions are 32 deep
    "group_size_m": (1, 1024, False),
    "num_warps": (1, 32, True),
    "num_stages": (1, 16, False),
}

# The INT8_TRITON_* variables keep the meaning they have in ComfyUI-INT8-Toolkit.
TOOLKIT_DEFAULT = Tile(128, 128, 64, 8, 4, 4)
_TOOLKIT_FLOOR = Tile(16, 16, 16, 1, 1, 1)


@dataclass(frozen=True)
class Pin:
    """Values that replace those fields in every candidate tile. With all six, one tile is left."""

    prefix: str = "QINDUCTOR_"
    values: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        for name, value in self.values:
            low, high, power_of_two = LIMITS[name]
            if not low <= value <= high or (power_of_two and value.bit_count() != 1):
                kind = "a power of two" if power_of_two else "a whole number"
                raise ValueError(f"{self.prefix}{name.upper()}={value}: must be {kind} from {low} to {high}")

    @classmethod
    def of(cls, tile: Tile, prefix: str = "tile.") -> "Pin":
        return cls(prefix, tuple(asdict(tile).items()))

    def __bool__(self) -> bool:
        return bool(self.values)

    def __str__(self) -> str:
        return " ".join(self.lines())

    def lines(self) -> list[str]:
        return [f"{self.prefix}{name.upper()}={value}" for name, value in self.values]

    def apply(self, tile: Tile) -> Tile:
        return replace(tile, **dict(self.values))


@dataclass(frozen=True)
class Pins:
    """The pin for each kind of GEMM."""

    fp8: Pin = Pin()
    int8: Pin = Pin()

    @classmethod
    def read(cls, environ: Mapping[str, str], tile: Tile | None = None) -> "Pins":
        """The option ``tile`` comes before the variables, but not before the one that asks for autotuning."""
        pin = Pin.of(tile) if tile else _read_pin(environ)
        if environ.get("INT8_TRITON_AUTOTUNE") == "1":
            return cls(fp8=pin, int8=Pin() if tile else pin)
        return cls(fp8=pin, int8=pin or _read_toolkit_pin(environ))

    def of(self, codes: torch.dtype) -> Pin:
        return self.int8 if codes == torch.int8 else self.fp8


def parse_tile(value: Any) -> Tile:
    """Six numbers in the order of the fields, as a sequence or as text such as the report's."""
    numbers = re.findall(r"-?[\d.]+", value) if isinstance(value, str) else value
    if not isinstance(numbers, list | tuple) or [str(n).isdecimal() for n in numbers] != [True] * len(LIMITS):
        raise ValueError(f"a tile is six whole numbers, not {value!r}: {', '.join(LIMITS)}")
    tile = Tile(*map(int, numbers))
    Pin.of(tile)  # which checks them
    return tile


def _variables(environ: Mapping[str, str], prefix: str) -> dict[str, str]:
    texts = {name: environ.get(prefix + name.upper(), "").strip() for name in LIMITS}
    return {name: text for name, text in texts.items() if text}


def _read_pin(environ: Mapping[str, str]) -> Pin:
    values = []
    for name, text in _variables(environ, "QINDUCTOR_").items():
        try:
            values.append((name, int(text)))
        except ValueError:
            raise ValueError(f"QINDUCTOR_{name.upper()}={text}: must be a whole number") from None
    return Pin("QINDUCTOR_", tuple(values))


def _read_toolkit_pin(environ: Mapping[str, str]) -> Pin:
    texts = _variables(environ, "INT8_TRITON_")
    if not texts:
        return Pin()
    values = asdict(TOOLKIT_DEFAULT)
    for name, text in texts.items():
        try:
            values[name] = max(int(text), getattr(_TOOLKIT_FLOOR, name))
        except ValueError:
            message = f"INT8_TRITON_{name.upper()}={text} is not a whole number; using {values[name]}"
            reporting.warn(message, strict=False)
    return Pin("INT8_TRITON_", tuple(values.items()))
