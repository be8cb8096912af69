"""The backend's options, from ``options=`` and the environment."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from qinductor import _torch, layouts
from qinductor.plans import FLOAT, Plan
from qinductor.reporting import Intended
from qinductor.templates.tiles import Pins, Tile, parse_tile

# Nothing follows an output head that could average its rounding error out.
OUTPUT_HEADS = (
    "*.lm_head",
    "*.embed_out",
    "*.final_layer",
    "*.predictions.decoder",
    "classifier",
    "score",
    "head",
)
# The default `skip` has these too, for convolutions alone.
# They read or write a UNet's residual stream with no norm between, and its outliers swamp INT8's steps.
UNNORMED_CONVOLUTIONS = ("*.conv_in", "*.conv_out", "*.conv_shortcut", "*.nin_shortcut", "*.skip_connection")
LORA_FACTOR = Intended("LoRA factor")
ROUTER = Intended("router: its error would send tokens to other experts")
CONV_IS_OFF = Intended("the option `conv` is off")
SCHEME_IS_NONE = Intended("scheme is 'none'")
_LORA_NAMES = re.compile(r"lora[._]?(a|b|up|down)(\.|$)|lora\w*\.(up|down)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """Everything that steers one compilation. ``docs/api.md`` gives each field's meaning."""

    scheme: str = "auto"
    rotate: bool = True
    activations: str = "dynamic"
    skip: tuple[str, ...] = OUTPUT_HEADS
    min_features: int = 1024
    conv: bool = False
    fast_accum: bool = True
    attention: str = "exact"
    strict: bool = False
    mode: str | None = None
    disable: bool = False
    pins: Pins = field(default_factory=Pins)
    inductor: Mapping[str, Any] = field(default_factory=dict)
    modulation: bool = False
    tile: Tile | None = None
    cuda_ops: bool = True
    check_kernels: bool | None = None
    plan: Plan | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], environ: Mapping[str, str]) -> "Options":
        """Options from the user's dictionary, with defaults from ``QINDUCTOR_<NAME>``."""
        given = {str(key).replace("-", "_"): value for key, value in given.items()}
        values: dict[str, Any] = {"disable": _parse(_flag, "QINDUCTOR_DISABLE", environ, False)}
        for name, parser in _PARSERS.items():
            if values["disable"] and name != "mode":
                continue
            key, source = (name, given) if name in given else (f"QINDUCTOR_{name.upper()}", environ)
            values[name] = _parse(parser, key, source, getattr(cls, name))
        inductor = {key: value for key, value in given.items() if key not in _PARSERS}
        _check_inductor_keys(inductor)
        if values["mode"]:
            inductor = {**_torch.list_mode_options(values["mode"]), **inductor}
        pins = Pins() if values["disable"] else Pins.read(environ, values["tile"])
        return cls(**values, pins=pins, inductor=inductor)

    @property
    def own_skips(self) -> tuple[str, ...]:
        """The globs that the user gave, which are expected to match something."""
        return () if self.skip == OUTPUT_HEADS else self.skip

    def planned(self, layer: str) -> str | None:
        """The scheme that the plan gives a layer. A ``scheme`` takes those that it does not name."""
        if self.plan is None:
            return None
        return self.plan.scheme_of(layer) or (FLOAT if self.scheme in ("auto", FLOAT) else None)

    def skipped_by(self, layer: str, *, conv: bool = False) -> str | None:
        globs = self.skip + UNNORMED_CONVOLUTIONS if conv and self.skip == OUTPUT_HEADS else self.skip
        return next((glob for glob in globs if matches(glob, layer)), None)

    def why_float(self, layer: str, *sizes: int, conv: bool = False, planned: bool = False) -> str | None:
        """Why a layer of this name, with these fans in and out, is not to be quantized.

        A plan overrides the default ``skip``, and ``min_features``.
        """
        if _LORA_NAMES.search(layer):
            return LORA_FACTOR
        if (self.own_skips or not planned) and (glob := self.skipped_by(layer, conv=conv)):
            return skip_reason(glob)
        if 0 in sizes:
            return "the weight is empty"
        if not planned and any(size < self.min_features for size in sizes):
            return Intended(f"narrower than min_features={self.min_features}")
        return None


def skip_reason(glob: str) -> str:
    return Intended(f"matches {glob!r} in skip")


def matches(glob: str, layer: str) -> bool:
    """Whether a glob matches a layer or a module above it."""
    parts = layer.split(".")
    names = (".".join(parts[: end + 1]) for end in range(len(parts)))
    # The leading dot lets `*.proj` match a `proj` directly under the compiled module.
    return any(fnmatchcase(name, glob) or fnmatchcase(f".{name}", glob) for name in names)


def _parse(parser: Callable[[Any], Any], key: str, source: Mapping[str, Any], default: Any) -> Any:
    if key not in source or (key.isupper() and not source[key].strip()):
        return default
    try:
        return parser(source[key])
    except ValueError as error:
        raise ValueError(f"qinductor: {key}={source[key]!r:.200}: {error}") from None


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError("must be true or false (1 or 0)")
    return text in ("1", "true", "on", "yes")


def _count(value: Any) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError("must be a whole number, 0 or more")
    return int(value)


def parse_globs(value: Any) -> tuple[str, ...]:
    globs = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(globs, list | tuple | set | frozenset) or not all(isinstance(g, str) for g in globs):
        raise ValueError("must be a list of globs, or one string of globs with commas between them")
    return tuple(glob.strip() for glob in globs if glob.strip())


def _one_of(value: Any, allowed: Iterable[str]) -> str:
    allowed = list(allowed)
    text = value.strip().lower() if isinstance(value, str) else value
    if text not in allowed:
        raise ValueError(f"must be {'one of ' * (len(allowed) > 1)}{', '.join(allowed)}")
    return text


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "scheme": lambda value: _one_of(value, ("auto", "none", *layouts.names())),
    "plan": lambda value: None if value is None else Plan.read(value),
    "rotate": _flag,
    "activations": lambda value: _one_of(value, ("dynamic", "float")),
    "skip": parse_globs,
    "min_features": _count,
    "modulation": _flag,
    "conv": _flag,
    "fast_accum": _flag,
    "attention": lambda value: _one_of(value, ("exact", "int8", "fp8")),
    "tile": lambda value: None if value is None else parse_tile(value),
    "cuda_ops": _flag,
    "check_kernels": lambda value: None if value is None else _flag(value),
    "strict": _flag,
    "mode": lambda value: None if value is None else _one_of(value, _torch.list_mode_options()),
}


def _check_inductor_keys(keys: Iterable[str]) -> None:
    known = _torch.inductor_config.get_config_copy() if keys else {}
    for key in keys:
        if key not in known:
            ours = difflib.get_close_matches(key, _PARSERS, n=1, cutoff=0.7)
            (nearest,) = ours or difflib.get_close_matches(key, [*_PARSERS, *known], n=1, cutoff=0)
            raise ValueError(
                f"qinductor: unknown option {key!r}; the nearest valid key is {nearest!r}. "
                f"The options are {', '.join(_PARSERS)}, and any key of Inductor's config."
            )
