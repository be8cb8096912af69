"""The name of a layer, which ``skip`` matches and the report shows."""

import re

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import nodes
from qinductor.passes.context import Context


def name_inputs(graph: Graph, context: Context) -> None:
    """Name each input by its place in the compiled module.

    Dynamo's own path to it starts at the frame being compiled, which after a graph break is somewhere inside.
    """
    paths: dict[int, str] = {}
    for prefix, module in context.call.model.named_modules() if context.call.model else ():
        codes = (
            (name, x) for name, x in module.named_buffers(prefix, False) if name.endswith("weight_codes")
        )
        for name, tensor in (*module.named_parameters(prefix, recurse=False), *codes):
            if id(tensor) not in paths or isinstance(module, torch.nn.Linear):
                paths[id(tensor)] = name
    for placeholder, value in context.values.items():
        path = paths.get(id(value)) or _torch.source_of(placeholder)
        name = _plain(path).replace("weight_codes", "weight")
        placeholder.meta["layer_name"] = name.removesuffix(".weight") or placeholder.name
        placeholder.meta["is_parameter"] = isinstance(value, torch.nn.Parameter)


def layer_name(weight: Node, call: Node | None = None) -> str:
    """A tied weight is named after its first use, the embedding; its output head keeps its own name."""
    path, module = next(reversed((call or weight).meta.get("nn_module_stack", {}).values()), ("", None))
    is_linear = isinstance(module, type) and issubclass(module, torch.nn.Linear)
    tied = any(nodes.name_of(user) == "embedding" for user in weight.users)
    return (call and is_linear and tied and _plain(path)) or weight.meta["layer_name"]


def _plain(path: str) -> str:
    """``attn.to_q`` for ``L['self']._modules['attn']._modules['to_q']`` and for ``L['self'].attn.to_q``."""
    containers = ("_modules", "_parameters", "_buffers")
    words = path.split(".")
    if "[" in path:
        path = path.replace("L['args'][0]", "L['self']")  # as a decorator on `forward` sees it
        words = ["".join(word) for word in re.findall(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)", path)]
        root = next((i for i, word in enumerate(words) if word in containers), min(1, len(words) - 1))
        words = words[root:]
    return ".".join(word for word in words if word not in (*containers, "_orig_mod"))
