"""What a call does with its arguments, found by running it again. One that cannot be run may do anything."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from qinductor import _torch
from qinductor.passes.analysis import nodes

_NOTHING = _torch.Replay(frozenset(), frozenset(), has_result=True)
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
_RESHAPES_IN_PLACE |= {"resize_", "resize_as_", "set_"}
# These give a part or a view of their argument, and have no operator of their name.
_READS_ATTRIBUTE = ("getattr", "_get_data_attr")
# A model's blocks make the same calls, and running one takes about a millisecond.
_by_signature: WeakKeyDictionary[Graph, dict[Any, _torch.Replay | None]] = WeakKeyDictionary()


def reshapes_in_place(node: Node) -> bool:
    return nodes.name_of(node) in _RESHAPES_IN_PLACE


def is_unknown(node: Node) -> bool:
    """Whether there is no telling what a call does, as with a higher-order op or a switch of mode."""
    return _replayed(node) is None


def has_result(node: Node) -> bool:
    replayed = _replayed(node)
    return bool(replayed and replayed.has_result)


def operators(node: Node) -> frozenset[str]:
    """Those that a call is known to reach, such as ``aten::mm``."""
    return (_replayed(node) or _NOTHING).operators


def written(node: Node) -> list[Node]:
    """The arguments that a call is known to write to."""
    positions = (_replayed(node) or _NOTHING).written
    return [argument for at, (argument, _) in enumerate(_tensors_given(node)) if at in positions]


def may_write(node: Node, argument: Node) -> bool:
    return is_unknown(node) or argument in written(node)


def may_alias(node: Node, argument: Node) -> bool:
    """Whether a result shares an argument's memory, or might in eager code or with other strides."""
    results, given = nodes.tensors(node), nodes.tensors(argument)
    if not (results and given):
        return False
    if nodes.storages(node) & nodes.storages(argument) or is_unknown(node):
        return True
    name = nodes.name_of(node)
    if any(map(_torch.is_subclass, given)) and name in ("getitem", *_READS_ATTRIBUTE):
        return True
    alike = (results[0].dtype, results[0].device) == (given[0].dtype, given[0].device)
    copies = node.kwargs.get("copy") is True
    return alike and not copies and argument is node.all_input_nodes[0] and _torch.may_return_argument(name)


def _tensors_given(node: Node) -> list[tuple[Node, Tensor]]:
    found: list[tuple[Node, Tensor]] = []
    map_arg((node.args, node.kwargs), lambda x: found.extend((x, traced) for traced in nodes.tensors(x)))
    return found


def _replayed(node: Node) -> _torch.Replay | None:
    if "replayed" not in node.meta:
        node.meta["replayed"] = _replay(node)
    return node.meta["replayed"]


def _replay(node: Node) -> _torch.Replay | None:
    name, op, given = nodes.name_of(node), _torch.describe_op(node.target), _tensors_given(node)
    ours = op.namespace == "qinductor" and not op.writes
    if node.op in ("placeholder", "get_attr", "output") or ours or name in _READS_ATTRIBUTE:
        return _NOTHING
    # Other people's functions and torch's private ones may change Python's state, and must not run twice.
    if not op.name and (not name or (name.startswith("_") and not _torch.is_aten_name(name))):
        return None
    if not given:
        return _NOTHING._replace(has_result=bool(node.users) or nodes.value(node) is not None)
    if reshapes_in_place(node):
        return _NOTHING._replace(written=frozenset([0]))
    if any(argument.meta.get("reshaped_in_place") for argument, _ in given):
        return None  # the shape that the call saw is lost

    def call(stand_ins: list[Tensor]) -> Any:
        left = iter(stand_ins)

        def stand_in(argument: Node) -> Any:
            traced = nodes.value(argument)
            if isinstance(traced, list | tuple) and nodes.tensors(argument):
                return [next(left) if isinstance(x, Tensor) else x for x in traced]
            return next(left) if isinstance(traced, Tensor) else traced

        args, kwargs = map_arg((node.args, node.kwargs), stand_in)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    known = _by_signature.setdefault(node.graph, {})
    signature = node.target, repr(map_arg((node.args, node.kwargs), _geometry))
    if signature not in known:
        known[signature] = _torch.replay(call, [traced for _, traced in given])
    return known[signature]


def _geometry(argument: Node) -> Any:
    """What a call could tell of an argument without reading it."""
    tensors = nodes.tensors(argument)
    if any(map(_torch.is_subclass, tensors)):
        return argument.name
    geometry = [(x.dtype, x.device, *map(_torch.hint, (*x.shape, *x.stride()))) for x in tensors]
    return geometry or nodes.value(argument)
