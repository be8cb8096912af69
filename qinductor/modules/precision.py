"""What the models of diffusers and transformers declare about their tensors, read as each library does."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from qinductor.modules.slots import plain_name, slots_of

KEPT = "the model keeps it in float32 (_keep_in_fp32_modules)"


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None = None) -> set[str]:
    """The float tensors that the model, or a model in it, declares too delicate for a narrow type.

    The names are those of ``slots_of``, such as ``time_embedder.linear_1.weight``. None of these tensors is
    to be quantized. With a ``dtype``, only those that ``from_pretrained`` widens when it loads in that type.
    """
    if not declares_float32(model):
        return set()
    floats = [name for name, slot in slots_of(model).items() if slot.dtype.is_floating_point]
    return names_kept_in_float32(model, floats, dtype)


def widened(model: nn.Module) -> set[str]:
    """Those of ``kept_in_float32`` that do stand out as float32 in a 16-bit model."""
    types = {x.dtype for x in model.parameters()} | {vars(x).get("weight_dtype") for x in model.modules()}
    if not types & {torch.float16, torch.bfloat16}:
        return set()
    held = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return names_kept_in_float32(model, [plain_name(name) for name, x in held if x.dtype == torch.float32])


def declares_float32(model: nn.Module) -> bool:
    return any(_float32_patterns(module, None) for module in model.modules())


def names_kept_in_float32(
    model: nn.Module, names: Iterable[str], dtype: torch.dtype | None = None
) -> set[str]:
    """``kept_in_float32`` among any names, such as a file's."""
    rules = {
        prefix: re.compile("|".join(patterns))
        for prefix, module in modules_of(model)
        if (patterns := _float32_patterns(module, dtype))
    }
    return {
        name
        for name in names
        if any(prefix in rules and rules[prefix].search(name[len(prefix) :]) for prefix in prefixes_of(name))
    }


def _float32_patterns(module: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """diffusers looks for whole words of a name. transformers looks for a pattern anywhere in it."""
    plain = declared(module, "_keep_in_fp32_modules")
    strict = declared(module, "_keep_in_fp32_modules_strict")
    if library_of(type(module)) != "transformers":
        return [rf"(^|\.){re.escape(word)}(\.|$)" for word in plain + strict]
    globs = plain if dtype in (None, torch.float16) else []
    globs += strict if dtype in (None, torch.float16, torch.bfloat16) else []
    return [glob.replace("*", ".*") for glob in globs]


def declare_quantized(model: nn.Module) -> None:
    """Have ``save_pretrained`` write what ``from_pretrained`` needs to find the quantizer and the tensors."""
    saved = {"quant_method": "qinductor", "scheme": "none"}
    own: Any
    for own in model.modules():
        library = library_of(type(own))
        if not library or not any("weight_tie" in vars(layer) for layer in own.modules()):
            continue
        if library == "transformers":
            own._weight_conversions = []  # it would give some tensors the names of its maker's files
        present = getattr(getattr(own, "config", None), "quantization_config", None)
        if getattr(own, "hf_quantizer", None) or "qinductor" in str(present).lower():
            continue  # any other config describes the files that the model came from
        if library == "transformers":
            own.config.quantization_config = saved
        elif hasattr(own, "_internal_dict"):
            own.register_to_config(quantization_config=saved)


def modules_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module, with what the names of its tensors start with."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield f"{plain_name(name)}.".lstrip("."), module


def prefixes_of(name: str) -> list[str]:
    """``""``, ``"a."`` and ``"a.b."`` for ``a.b.c``."""
    return ["", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")]


def declared(module: nn.Module, attribute: str) -> list[str]:
    """The wrappers of peft and ``torch.compile`` would answer for the model in them, under other names."""
    value = inspect.getattr_static(module, attribute, None)
    return [value] if isinstance(value, str) else [*value] if isinstance(value, list | tuple | set) else []


def library_of(kind: type) -> str | None:
    """The library whose ``from_pretrained`` loads a class of models."""
    names = {base.__name__ for base in kind.__mro__}
    return "transformers" if "PreTrainedModel" in names else "diffusers" if "ModelMixin" in names else None
