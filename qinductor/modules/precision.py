"""What the models of diffusers and transformers declare about their tensors, read as each library does."""

import inspect
import re
from collections.abc import Iterator

import torch
from torch import nn

from qinductor.modules.slots import plain_name, slots_of

KEPT = "the model keeps it in float32 (_keep_in_fp32_modules)"


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None = None) -> set[str]:
    """The float tensors that the model, or a model in it, declares too delicate for a narrow type.

    The names are those of ``slots_of``, such as ``time_embedder.linear_1.weight``. None of these tensors is
    to be quantized. With a ``dtype``, only those that ``from_pretrained`` widens when it loads in that type.
    """
    rules = [
        (prefix, re.compile(pattern))
        for prefix, module in _modules(model)
        for pattern in _float32_patterns(module, dtype)
    ]
    return {
        name
        for name, slot in (slots_of(model) if rules else {}).items()
        if slot.dtype.is_floating_point
        and any(name.startswith(prefix) and rule.search(name[len(prefix) :]) for prefix, rule in rules)
    }


def _float32_patterns(module: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """diffusers looks for whole words of a name. transformers looks for a pattern anywhere in it."""
    plain = _declared(module, "_keep_in_fp32_modules")
    strict = _declared(module, "_keep_in_fp32_modules_strict")
    if not _is_of_transformers(module):
        return [rf"(^|\.){re.escape(word)}(\.|$)" for word in plain + strict]
    globs = plain * (dtype in (None, torch.float16)) + strict * (
        dtype in (None, torch.float16, torch.bfloat16)
    )
    return [glob.replace("*", ".*") for glob in globs]


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module, with what the names of its tensors start with."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield f"{plain_name(name)}.".lstrip("."), module


def _declared(module: nn.Module, attribute: str) -> list[str]:
    """The wrappers of peft and ``torch.compile`` would answer for the model in them, under other names."""
    value = inspect.getattr_static(module, attribute, None)
    return [value] if isinstance(value, str) else [*value] if isinstance(value, list | tuple | set) else []


def _is_of_transformers(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
