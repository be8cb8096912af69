"""What the reader asks a checkpoint format, and the registry of formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from qinductor.checkpoints.container import Entry
from qinductor.layouts.serialized import SerializedLayer
from qinductor.layouts.weight import QuantizedWeight

Tensors = dict[str, Entry]  # of one layer, by the names that follow the layer's


@dataclass
class Format(ABC):
    """A convention of keys and metadata for quantized weights. An instance serves one checkpoint.

    Most formats need only ``signs`` and ``read``. The methods are in the order in which they are called.
    """

    path: Path
    metadata: Sequence[Mapping[str, str]]  # of each file
    layers: Mapping[str, Tensors]  # by the layer's name with its dot

    signs: ClassVar[tuple[str, ...]] = ()  # beside a `weight`, any of these tensors tells the format
    others: ClassVar[tuple[str, ...]] = ()  # the further tensors that a weight may have
    is_fallback: ClassVar[bool] = False  # whether it is asked to recognize a layer only after the others
    needs_model: ClassVar[bool] = False  # whether some weights cannot be read without the model's shapes

    @staticmethod  # noqa: B027
    def rename(tensors: Tensors) -> None:
        """If the codes of a layer have another name, call them ``weight``."""

    def listed_parts(self, stem: str, tensors: Tensors, own: Mapping[str, torch.dtype]) -> Tensors | None:
        """The tensors that make up a layer's weight, if the file says which. ``own`` are the model's.

        Whatever is removed from ``tensors`` is not given to the model.
        """
        return None

    def essential(self, codes: Entry) -> tuple[str, ...]:
        """The tensors that belong to such codes even if the model has some of the same names."""
        return self.signs + self.others

    def recognizes(self, parts: Tensors) -> bool:
        """Whether a layer for which the file lists no parts is in this format."""
        return any(sign in parts for sign in self.signs)

    def describe(self, name: str, parts: Tensors) -> tuple[dict[str, Any], Tensors]:
        """The settings of the weight of this name, and the tensors to load for ``read``."""
        return {}, parts

    @abstractmethod
    def read(self, saved: SerializedLayer) -> QuantizedWeight:
        """Take every tensor, or raise ``UnsupportedLayout``. The codes may be on the ``meta`` device."""


REGISTRY: list[type[Format]] = []


def register(kind: type[Format]) -> type[Format]:
    REGISTRY.append(kind)
    REGISTRY.sort(key=lambda other: other.is_fallback)
    return kind


def is_nested(leaf: str) -> bool:
    """Whether a name with a dot counts as a layer's: below ``weight``, or below a format's own module."""
    outer = leaf.partition(".")[0] + "."
    signs = (sign for kind in REGISTRY for sign in kind.signs)
    return "." in leaf and (outer == "weight." or any(sign.startswith(outer) for sign in signs))


def is_like_a_part(leaf: str) -> bool:
    is_known = any(leaf in kind.signs + kind.others for kind in REGISTRY)
    return is_known or leaf.startswith("weight") or "scale" in leaf or is_nested(leaf)
