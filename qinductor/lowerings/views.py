"""Look through the views in Inductor's graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from qinductor import _torch


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or _torch.is_plain_view(node)


def base(node: Any) -> Node:
    return base(node.args[0]) if is_view(node) else node


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read its values, through any views."""
    for user in node.users:
        if user.target is not torch.ops.aten.sym_size.int:
            yield from readers(user) if is_view(user) else [user]
