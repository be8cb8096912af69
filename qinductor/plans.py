"""A plan: the scheme of each layer of a model."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from qinductor import layouts
from qinductor.reporting import Intended

VERSION = 1
FLOAT = "none"
PEFT = "base_model.model."  # what peft puts before a model's names
IN_FLOAT = Intended("the plan leaves it in float")


@dataclass(frozen=True, repr=False)
class Plan:
    """``layers`` has a scheme for each name or glob. The figures are what ``qinductor.plan`` measured."""

    layers: Mapping[str, str]
    sqnr: float | None = field(default=None, compare=False)
    bits: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Mapping) or not self.layers:
            raise ValueError('a plan needs "layers", with a scheme for each name')
        if not all(isinstance(figure, int | float | None) for figure in (self.sqnr, self.bits)):
            raise ValueError('the "sqnr" and "bits" of a plan must be numbers')
        for name, scheme in self.layers.items():
            if not isinstance(name, str) or scheme not in (FLOAT, *layouts.names()):
                raise ValueError(
                    f"{name!r} has {scheme!r}, and must have one of {FLOAT}, {', '.join(layouts.names())}"
                )

    @classmethod
    def read(cls, given: Any) -> "Plan":
        """From a plan, its dictionary or the path of its file."""
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            try:
                given = json.loads(Path(given).expanduser().read_bytes())
            except OSError as error:
                raise ValueError(f"cannot be read: {error.strerror}") from None
            except ValueError as error:
                raise ValueError(f"is not JSON: {error}") from None
        if not isinstance(given, Mapping):
            raise ValueError("must be a plan, its dictionary, or the path of its file")
        if given.get("version", VERSION) != VERSION:
            raise ValueError(
                f"has the version {given['version']!r}, and this qinductor reads version {VERSION}"
            )
        return cls(given.get("layers", {}), given.get("sqnr"), given.get("bits"))

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "sqnr": self.sqnr, "bits": self.bits, "layers": dict(self.layers)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).expanduser().write_text(self.to_json(), encoding="utf-8")

    def entry_for(self, layer: str) -> str | None:
        """The layer's name, or else that of the nearest module above it, or else the first glob that fits."""
        spellings = (own.split(".") for own in dict.fromkeys((layer.removeprefix(PEFT), layer)))
        names = [".".join(words[:end]) for words in spellings for end in range(len(words), 0, -1)]
        globs = (
            glob
            for glob in self._globs
            for name in names
            if fnmatchcase(name, glob) or fnmatchcase(f".{name}", glob)
        )
        return next(chain((name for name in names if name in self.layers), globs), None)

    def scheme_of(self, layer: str) -> str | None:
        return None if (entry := self.entry_for(layer)) is None else self.layers[entry]

    def unmatched(self, layers: Iterable[str]) -> list[str]:
        """The entries that none of these layers gets. A measured plan lists all that stay in float too."""
        used = set(map(self.entry_for, layers))
        meant = (entry for entry, scheme in self.layers.items() if scheme != FLOAT or self.bits is None)
        return [entry for entry in meant if entry not in used]

    def below(self, prefix: str) -> "Plan":
        """For a model whose names all start so."""
        return Plan({prefix + name: scheme for name, scheme in self.layers.items()}, self.sqnr, self.bits)

    @cached_property
    def _globs(self) -> list[str]:
        return [entry for entry in self.layers if set(entry) & set("*?[")]

    def __hash__(self) -> int:
        return hash(tuple(self.layers.items()))

    def __repr__(self) -> str:
        schemes = [*self.layers.values()]
        facts = [
            f"{schemes.count(scheme)} in {'float' if scheme == FLOAT else scheme}"
            for scheme in dict.fromkeys(schemes)
        ]
        facts += [f"{self.bits:.2f} bits a weight"] if self.bits else []
        facts += [f"{self.sqnr:.1f} dB"] if self.sqnr is not None else []
        return f"<plan of {len(schemes)} layers: {', '.join(facts)}>"


def unmatched_warning(entries: list[str]) -> str:
    more = f" and {len(entries) - 1} more" * (len(entries) > 1)
    return f"{entries[0]!r}{more} in the plan matches no layer that could be quantized"
