"""The q, k and v of every layer of three pretrained models."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from harness import photograph
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool


class Recorder(TorchFunctionMode):
    """Keeps the operands of each call of attention."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            q, k, v = args[:3]
            # The model's own scale goes into q, so that every call has the usual one.
            q = q * (kwargs.get("scale") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
            self.calls.append(Call(q, k, v, bool(kwargs.get("is_causal"))))
        return function(*args, **kwargs)


def dinov2() -> tuple[Any, Tensor]:
    """A photograph of 644 × 644."""
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", dtype=torch.float32)
    return model, F.interpolate(photograph(), 644, mode="bicubic")


def whisper() -> tuple[Any, Tensor]:
    """The encoder, on 30 s of a made-up voice: a wandering pitch and its overtones, in syllables."""
    name, time = "openai/whisper-tiny", torch.arange(480_000, dtype=torch.float64) / 16_000
    phase = 2 * torch.pi * (130 + 30 * (1.3 * time).sin() + 15 * (7.1 * time).sin()).cumsum(0) / 16_000
    overtones = sum((n * phase).sin() * (n * (2.3 * time).sin() + time).cos() / n for n in range(1, 25))
    sound = (overtones * (11 * time).sin().relu() / 8).float().numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).encoder
    return model, features(sound, sampling_rate=16_000, return_tensors="pt").input_features


def smollm2() -> tuple[Any, Tensor]:
    """The first 768 tokens of the GPL-3."""
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("/usr/share/common-licenses/GPL-3").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32), ids[:, :768]


MODELS: dict[str, Callable[[], tuple[Any, Tensor]]] = {
    "DINOv2-S": dinov2,
    "Whisper tiny": whisper,
    "SmolLM2-135M": smollm2,
}


@torch.no_grad()
def calls_of(name: str) -> list[Call]:
    model, inputs = MODELS[name]()
    with Recorder() as recorder:
        model(inputs)
    return recorder.calls
