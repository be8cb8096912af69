"""The repeated blocks of a model, found by its structure."""

from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_WIDTHS = ("in_features", "nf")  # the second is GPT-2's


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists that have linear layers, or else the model itself."""

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_member = isinstance(parent, nn.ModuleList) and not isinstance(child, _CONTAINERS)
            if is_member and any(
                hasattr(inner, name) for inner in [*child.modules()][1:] for name in _WIDTHS
            ):
                yield child
            else:
                yield from search(child)

    return list(dict.fromkeys(search(model))) or [model]
