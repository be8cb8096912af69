"""The nodes' inputs and outputs. Saved workflows depend on every name and on the order of the widgets."""

import logging
import math
import os
from dataclasses import asdict
from typing import Any, ClassVar

from qinductor import layouts, reporting
from qinductor.autotune import tuning
from qinductor.integrations.comfyui.blocks import TILE_KEY, CompiledBlocks
from qinductor.integrations.comfyui.sampling import Follower
from qinductor.options import OUTPUT_HEADS, Options, parse_globs
from qinductor.spike.schedule import SpikeSchedule
from qinductor.templates.tiles import LIMITS, TOOLKIT_DEFAULT, Pins, Tile, parse_tile

_log = logging.getLogger("comfyui.qinductor")  # not below "qinductor", which is silent at INFO


def _widget(kind: Any, default: Any, tooltip: str, **limits: float) -> tuple[Any, dict[str, Any]]:
    return kind, {"default": default, "tooltip": tooltip, **limits}


def _size(default: int, tooltip: str, least: int = 1) -> tuple[Any, dict[str, Any]]:
    return _widget("INT", default, tooltip, min=least, max=2**20)


class Compile:
    DESCRIPTION = "Runs the model's blocks in FP8 or INT8. A quantized checkpoint keeps its own format."
    CATEGORY, FUNCTION, RETURN_TYPES = "qinductor", "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        schemes = ["auto", "none", *layouts.names()]
        return {
            "required": {
                "model": ("MODEL",),
                "scheme": _widget(schemes, "auto", "How float weights are quantized."),
                "activations": _widget(["dynamic", "float"], "dynamic", "float rounds the weights only."),
                "rotate": _widget("BOOLEAN", True, "Rotate INT8 weights and inputs, for accuracy."),
                "min_features": _size(Options.min_features, "Narrower layers stay in float.", least=0),
                "skip": _widget("STRING", "", "Layers of each block to leave in float, such as img_attn.*"),
                "strict": _widget("BOOLEAN", False, "Stop with an error where there would be a warning."),
            },
            "optional": {
                "attention": _widget(
                    ["exact", "int8", "fp8"], "exact", "int8 is the more accurate of the fast two."
                )
            },
        }

    def run(self, model: Any, skip: str = "", **options: Any) -> tuple[Any]:
        options["skip"] = parse_globs(skip) or OUTPUT_HEADS
        Options.read(options, os.environ)  # so that this node gets the blame, and not the sampler
        clone = model.clone()
        CompiledBlocks(options).attach(clone)
        return (clone,)


class KernelConfig:
    DESCRIPTION = "Pins the tile of this model's GEMMs, or finds the fastest one. It needs the compile node."
    CATEGORY, FUNCTION = "qinductor", "run"
    RETURN_TYPES, RETURN_NAMES = ("MODEL", "STRING"), ("model", "summary")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tile = {
            name: _widget("INT", getattr(TOOLKIT_DEFAULT, name), "A power of two." * power, min=low, max=high)
            for name, (low, high, power) in LIMITS.items()
        }
        return {
            "required": {
                "model": ("MODEL",),
                **tile,
                "run_microbench": _widget(
                    "BOOLEAN", False, "Time this tile and others, and use the fastest."
                ),
                "scheme": _widget(["auto", "fp8", "int8"], "auto", "The kind of GEMM to time."),
                "m": _size(4608, "The tokens of the layer to time."),
                "n": _size(3072, "Its outputs."),
                "k": _size(3072, "Its inputs."),
                "warmup": _size(10, "Untimed rounds.", least=0),
                "iterations": _size(50, "Timed rounds."),
            }
        }

    def run(self, model: Any, run_microbench: bool = False, **given: Any) -> tuple[Any, str]:
        tile = parse_tile([given.pop(name) for name in LIMITS])
        summary = ""
        if run_microbench:
            tile, summary = _fastest(model.load_device, tile, **given)
        summary += f"The tile of this model is {tile}."
        if not Pins.read(os.environ, tile).int8:
            summary += " Its INT8 layers ignore that, because INT8_TRITON_AUTOTUNE is 1."
        _log.info("qinductor: %s", summary)
        clone = model.clone()
        clone.model_options.setdefault("transformer_options", {})[TILE_KEY] = tuple(asdict(tile).values())
        return clone, summary


def _fastest(device: Any, own: Tile, scheme: str, m: int, n: int, k: int, **rounds: int) -> tuple[Tile, str]:
    tuner = tuning.Tuner([(m, n, k)], scheme, warmup=rounds["warmup"], iterations=rounds["iterations"])
    trials = tuner.rank(device, [own])
    top = [trial for trial in trials if trial.tile and not trial.fault][:3]
    faults = "".join(f"{trial.tile}: {trial.fault}\n" for trial in trials if trial.fault)
    summary = f"The fastest tiles:\n{tuner.table(top)}\n{faults}{tuner.advice(trials, device)}\n"
    return tuning.winner(trials), summary


class SpikeAttention:
    DESCRIPTION = "Makes attention sparse in the later steps, and reuses it. It needs the compile node."
    CATEGORY, FUNCTION, RETURN_TYPES = "qinductor", "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        default, unit = SpikeSchedule(), {"min": 0.0, "max": 1.0, "step": 0.01}

        def fraction(name: str, tooltip: str, least: float = 0.0) -> tuple[Any, dict[str, Any]]:
            return _widget("FLOAT", getattr(default, name), tooltip, **unit | {"min": least})

        return {
            "required": {
                "model": ("MODEL",),
                "switch_pct": fraction("switch_pct", "The part of the run that stays dense."),
                "tau": _widget(
                    "FLOAT", 0.05, "With no coverage: a kept block's least share of the largest.", **unit
                ),
                "cap_pct": fraction("cap_pct", "The largest part of the blocks that is kept.", 0.01),
                "spike": _widget("BOOLEAN", default.spike, "Keep only some blocks of keys."),
                "cache": _widget("BOOLEAN", default.cache, "Reuse attention on every other late step."),
            },
            "optional": {
                "coverage": fraction("coverage", "The share of the softmax that is kept. At 0, tau decides.")
            },
        }

    def run(self, model: Any, tau: float, coverage: float = 0.0, **settings: Any) -> tuple[Any]:
        rule: dict[str, Any] = {"coverage": coverage} if coverage else {"tau": tau}
        follower, clone = Follower(SpikeSchedule(**settings | rule)), model.clone()
        follower.attach(clone)
        return (clone,)


class Status:
    DESCRIPTION = "Tells which layers were quantized, what was fused, and which kernels run."
    CATEGORY, FUNCTION, OUTPUT_NODE = "qinductor", "run", True
    RETURN_TYPES, RETURN_NAMES = ("STRING",), ("report",)
    _AFTER: ClassVar = ("*", {"tooltip": "Connect the sampler's output, so that this node runs after it."})

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}, "optional": {"after": cls._AFTER}}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return math.nan

    def run(self, after: Any = None) -> dict[str, Any]:
        report = reporting.report()
        text = str(report) if report.graphs else "qinductor: no model has run behind the compile node yet."
        _log.info("%s", text)
        return {"ui": {"text": [text]}, "result": (text,)}


NODE_CLASS_MAPPINGS = {
    "QInductorCompile": Compile,
    "QInductorKernelConfig": KernelConfig,
    "QInductorSpikeAttention": SpikeAttention,
    "QInductorStatus": Status,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "QInductorCompile": "qinductor: Compile Model",
    "QInductorKernelConfig": "qinductor: Kernel Config",
    "QInductorSpikeAttention": "qinductor: Spike Attention",
    "QInductorStatus": "qinductor: Status",
}
