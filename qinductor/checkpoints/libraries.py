"""What ``from_pretrained`` of diffusers and transformers does beyond copying tensors by name."""

import copy
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.checkpoints import folders
from qinductor.modules.precision import declared, declares_float32, library_of, modules_of, prefixes_of
from qinductor.modules.slots import Slot, slots_of

# Buffers that transformers once saved, and now computes.
_ONCE_SAVED = {"rotary_emb.inv_freq": r"rotary_emb\.inv_freq", "position_ids": r"(^|\.)position_ids$"}
_OLD_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}
_OLD_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def models_in(model: nn.Module) -> dict[str, Any]:
    """The outermost models of either library, by what the names of their tensors start with."""
    found: dict[str, Any] = {}
    for prefix, module in modules_of(model):
        if library_of(type(module)) and not any(outer in found for outer in prefixes_of(prefix)):
            found[prefix] = module
    return found


def has_conventions(model: nn.Module) -> bool:
    """Whether a model is of either library, or declares float32 modules as theirs do."""
    return bool(models_in(model)) or declares_float32(model)


def is_named_unlike_comfyui(model: nn.Module | Path) -> bool:
    """Whether it is a denoiser of diffusers. ComfyUI has their makers' names, as diffusers does for Qwen."""
    if isinstance(model, Path):
        name = str(folders.read_config(model).get("_class_name"))
    else:
        kind = type(models_in(model).get(""))
        name = kind.__name__ * (library_of(kind) == "diffusers")
    return bool(re.search("Transformer|UNet", name)) and name != "QwenImageTransformer2DModel"


def tie_empty_weights(model: nn.Module) -> None:
    """accelerate's empty weights are untied."""
    modules: set[Any] = {model, *models_in(model).values()}
    for module in modules:
        if hasattr(module, "tie_weights") and any(parameter.is_meta for parameter in module.parameters()):
            module.tie_weights()


def older_names(model: nn.Module, names: Collection[str]) -> dict[str, str]:
    """For some of a model's names, the one that files from earlier releases of its library have."""
    found = {
        name: name.removesuffix(new) + old
        for name in (names if models_in(model) else ())
        for new, old in _OLD_ENDINGS.items()
        if name.endswith(new)
    }
    for prefix, module in modules_of(model):
        if vars(module).get("_from_deprecated_attn_block"):
            for new, old in _OLD_ATTENTION.items():
                found |= {f"{prefix}{new}.{leaf}": f"{prefix}{old}.{leaf}" for leaf in ("weight", "bias")}
    return found


def base_prefix(model: nn.Module) -> str | None:
    """What a model with a head has before the names of a file that was saved without it, as GPT-2's was."""
    base = getattr(models_in(model).get(""), "base_model_prefix", None)
    return f"{base}." if base else None


def may_be_unused(model: nn.Module, names: Collection[str]) -> Callable[[str], bool]:
    """Tells the tensors that a file may have although the model has no place for them."""
    rules = _rules(model, "_keys_to_ignore_on_load_unexpected")
    for prefix, module in models_in(model).items():
        for ending, pattern in _ONCE_SAVED.items() if library_of(type(module)) == "transformers" else ():
            rules.setdefault(prefix, []).extend([pattern] * any(name.endswith(ending) for name in names))
    return _matcher(rules)


def may_be_missing(model: nn.Module) -> Callable[[str], bool]:
    """Tells the model's tensors that a file need not have."""
    return _matcher(_rules(model, "_keys_to_ignore_on_load_missing"))


def _rules(model: nn.Module, attribute: str) -> dict[str, list[str]]:
    return {prefix: found for prefix, module in modules_of(model) if (found := declared(module, attribute))}


def _matcher(rules: Mapping[str, list[str]]) -> Callable[[str], bool]:
    return lambda name: any(
        re.search(pattern, name[len(prefix) :])
        for prefix in prefixes_of(name)
        for pattern in rules.get(prefix, ())
    )


def as_built(
    model: nn.Module, dtype: torch.dtype, unfilled: Mapping[str, Slot]
) -> tuple[dict[str, torch.dtype], dict[str, Tensor]]:
    """The types that ``from_pretrained`` takes from the constructor, and values for the ``unfilled`` slots.

    It builds the model with ``dtype`` as torch's default, and only the constructor knows which tensors then
    are float32 all the same. So the model is built once more, without its weights.
    """
    dtypes, values = {}, {}
    for prefix, module in models_in(model).items():
        library = library_of(type(module))
        own = {name[len(prefix) :]: slot for name, slot in unfilled.items() if name.startswith(prefix)}
        if type(module).__module__.partition(".")[0] != library or (library == "diffusers" and not own):
            continue  # a subclass may need other arguments, and diffusers casts all that it loads
        empty = [name for name, slot in own.items() if slot.device.type == "meta"]
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                build = _build_diffusers if library == "diffusers" else _build_transformers
                built = build(module, dtype, empty)
        except Exception as error:  # a constructor may raise anything
            reporting.current().notes.append(
                f"load_ could not build a second {type(module).__name__} ({error!r}), so its parameters all "
                "get one type, and the buffers that files do not hold keep theirs"
            )
            continue
        for name, slot in built.items():
            if library == "transformers" or name in own:
                dtypes[prefix + name] = slot.dtype
            if name in empty and slot.shape == own[name].shape and slot.device.type != "meta":
                values[prefix + name] = getattr(slot.module, slot.attribute).detach()
    return dtypes, values


def _build_diffusers(like: Any, dtype: torch.dtype, wanted: Collection[str]) -> dict[str, Slot]:
    """It counts positional arguments among those that were left at their defaults."""
    config = {**like.config, "_use_default_values": []}
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with importlib.import_module("accelerate").init_empty_weights():
            return slots_of(type(like).from_config(config))
    finally:
        torch.set_default_dtype(before)


def _build_transformers(like: Any, dtype: torch.dtype, wanted: Collection[str]) -> dict[str, Slot]:
    """Its ``initialize_weights`` computes into whatever has memory."""
    with torch.device("meta"):
        built = type(like)._from_config(copy.deepcopy(like.config), dtype=dtype)
    slots = slots_of(built)
    blank = {name: slots[name] for name in wanted if name in slots}
    for slot in blank.values():
        unset = torch.nan if slot.dtype.is_floating_point else 0
        slot.put(torch.full(slot.shape, unset, dtype=slot.dtype, device="cpu"))
    if blank:
        built.initialize_weights()
    uncomputed = {name for name, slot in blank.items() if getattr(slot.module, slot.attribute).isnan().any()}
    return {name: slot for name, slot in slots_of(built).items() if name not in uncomputed}


def model_for(path: Path) -> nn.Module | None:
    """A model without weights that declares what the class in a checkpoint's ``config.json`` does.

    Only the libraries' own classes are looked up: no code that comes with a checkpoint is run.
    """
    try:
        config = folders.read_config(path)
        if name := config.get("_class_name"):
            kind, model = getattr(importlib.import_module("diffusers"), name), nn.Module()
            model._keep_in_fp32_modules = getattr(kind, "_keep_in_fp32_modules", None)  # type: ignore[assignment]
            return model
        if names := config.get("architectures"):  # the models inside it have declarations of their own
            kind = getattr(importlib.import_module("transformers"), names[0])
            with torch.device("meta"):
                return kind(kind.config_class.from_dict(config))
    except Exception as error:  # a constructor may raise anything
        reporting.warn_now(
            f"the config.json of {path} does not tell which layers the model keeps in float32 ({error!r}). "
            "If there are any, name them in `skip`."
        )
    return None
