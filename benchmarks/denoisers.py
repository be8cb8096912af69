"""The denoisers that people run, with random weights and the inputs of one step.

Images are 1024 × 1024. A ``tiny`` model has one narrow block of each kind and a few dozen tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch

Inputs = dict[str, Any]
Built = tuple[Any, Inputs]

DENOISERS: dict[str, Callable[..., Built]] = {}
_TINY = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 1}


def build(name: str, device: str, tiny: bool = False, dtype: Any = torch.bfloat16, **sizes: Any) -> Built:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device), torch.no_grad():
            return DENOISERS[name](tiny, **sizes)
    finally:
        torch.set_default_dtype(torch.float32)


def denoiser(name: str) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    return lambda make: DENOISERS.setdefault(name, make)


def _model(kind: Any, **config: Any) -> Any:
    """In the dtypes that ``from_pretrained`` gives it."""
    model = kind(**config).eval()
    for name, parameter in model.named_parameters():
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    return model


def _grid(*sizes: int) -> torch.Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes)).to(torch.get_default_dtype())


def _usual(tokens: int, channels: int, text: int, *text_width: int) -> Inputs:
    return {
        "hidden_states": torch.randn(1, tokens, channels),
        "encoder_hidden_states": torch.randn(1, text, *text_width),
        "timestep": torch.tensor([0.5]),
    }


@denoiser("FLUX.1")
def _flux(tiny: bool, side: int = 64, layers: Sequence[int] = (19, 38)) -> Built:
    side, text = (6, 8) if tiny else (side, 512)
    config = {"num_layers": layers[0], "num_single_layers": layers[1]}
    if tiny:
        config = _TINY | {"num_single_layers": 1, "axes_dims_rope": (8, 12, 12)}
    model = _model(diffusers.FluxTransformer2DModel, guidance_embeds=True, **config)
    inputs = _usual(side**2, 64, text, 4096) | {"pooled_projections": torch.randn(1, 768)}
    positions = {"img_ids": _grid(1, side, side), "txt_ids": torch.zeros(text, 3)}
    return model, inputs | positions | {"guidance": torch.tensor([3.5])}


@denoiser("FLUX.2 klein")
def _flux2(tiny: bool) -> Built:
    side, text = (6, 8) if tiny else (64, 512)
    config = {"num_attention_heads": 32, "num_single_layers": 24, "joint_attention_dim": 12288}
    if tiny:
        config |= _TINY | {"num_single_layers": 1, "axes_dims_rope": (8, 8, 8, 8)}
    model = _model(diffusers.Flux2Transformer2DModel, guidance_embeds=False, **config)
    positions = {"img_ids": _grid(1, side, side, 1), "txt_ids": _grid(1, 1, 1, text)}
    return model, _usual(side**2, 128, text, 12288) | positions


@denoiser("Qwen-Image")
def _qwen_image(tiny: bool) -> Built:
    side, config = (6, _TINY | {"axes_dims_rope": (8, 12, 12)}) if tiny else (64, {})
    model = _model(diffusers.QwenImageTransformer2DModel, **config)
    return model, _usual(side**2, 64, 77, 3584) | {"img_shapes": [(1, side, side)]}


@denoiser("Qwen-Image 2.1")
def _qwen_image_21(tiny: bool) -> Built:
    """A step that reads the prompt's keys and values from the cache."""
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    side, config = (6, _TINY | {"axes_dims_rope": (8, 12, 12)}) if tiny else (64, {})
    model = _model(diffusers.QwenImage21Transformer2DModel, **config)
    inputs = _usual(side**2, 64, 77, 4096) | {
        "img_shapes": [[(1, side, side)]],
        "img_mask": torch.arange(77 + side**2 // 4)[None] >= 77,
        "kv_cache": QwenImage21KVCache(model.config.num_layers),
    }
    model(**inputs, kv_cache_mode="extract")
    return model, inputs | {"kv_cache_mode": "cached"}


@denoiser("Z-Image")
def _z_image(tiny: bool) -> Built:
    narrow = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [8, 12, 12]}
    side, config = (12, narrow | {"n_layers": 1, "n_refiner_layers": 1}) if tiny else (128, {})
    model = _model(diffusers.ZImageTransformer2DModel, **config)
    for token in (model.x_pad_token, model.cap_pad_token):
        token.normal_()  # a row of zeros gives torchao a NaN
    image, prompt = torch.randn(16, 1, side, side), torch.randn(77, 2560)
    return model, {"x": [image], "t": torch.tensor([0.5]), "cap_feats": [prompt]}


@denoiser("Krea 2")
def _krea2(tiny: bool) -> Built:
    """The prompt is padded, and a mask hides the padding."""
    side, text, kept, config = 64, 512, 77, {}
    if tiny:
        side, text, kept = 6, 24, 7
        config = _TINY | {"num_key_value_heads": 1, "intermediate_size": 128, "axes_dims_rope": (8, 12, 12)}
        config |= {"text_hidden_dim": 40, "text_intermediate_size": 64}
    model = _model(diffusers.Krea2Transformer2DModel, **config)
    return model, _usual(side**2, 64, text, 12, model.config.text_hidden_dim) | {
        "position_ids": torch.cat([torch.zeros(text, 3), _grid(1, side, side)]),
        "encoder_attention_mask": torch.arange(text)[None] < kept,
    }


@denoiser("LTX-2")
def _ltx2(tiny: bool) -> Built:
    """121 frames of 512 × 768 with their sound, and 200 of 1024 prompt tokens."""
    (frames, height, width), audio, text, kept, config = (16, 16, 24), 126, 1024, 200, {}
    if tiny:
        (frames, height, width), audio, text, kept = (2, 4, 5), 18, 24, 7
        config = _TINY | {"cross_attention_dim": 64, "audio_num_attention_heads": 2}
        config |= {"audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
    model = _model(diffusers.LTX2VideoTransformer3DModel, rope_type="split", **config)
    mask = (torch.arange(text)[None] < kept).long()
    return model, _usual(frames * height * width, 128, text, 3840) | {
        "audio_hidden_states": torch.randn(1, audio, 128),
        "audio_encoder_hidden_states": torch.randn(1, text, 3840),
        "timestep": torch.tensor([500.0]),
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "num_frames": frames,
        "height": height,
        "width": width,
        "audio_num_frames": audio,
    }


@denoiser("Wan 14B")
def _wan(tiny: bool) -> Built:
    """10 of its 40 blocks, on the 32,760 tokens of 81 frames of 480 × 832."""
    latent, config = ((2, 6, 8), _TINY | {"ffn_dim": 128}) if tiny else ((21, 60, 104), {"num_layers": 10})
    return _model(diffusers.WanTransformer3DModel, **config), {
        "hidden_states": torch.randn(1, 16, *latent),
        "encoder_hidden_states": torch.randn(1, 77, 4096),
        "timestep": torch.tensor([500]),
    }


@denoiser("MiniMax H3")
def _h3(tiny: bool) -> Built:
    """5 of its 50 blocks, on 38,208 tokens of text, sound and video."""
    latent, audio, text, config = (37, 24, 42), 835, 77, {"num_layers": 5}
    if tiny:
        latent, audio, text = (2, 3, 4), 9, 19
        config = _TINY | {"hidden_size": 48, "ffn_dim": 128, "rope_freq_dim": 4, "num_refiner_layers": 1}
        config |= {"time_embed_hidden_dim": 48, "time_embed_dim": 32}
    model, grid = _model(diffusers.MiniMaxH3Transformer3DModel, **config), _grid(*latent).float()
    tags = torch.tensor([1] * text + [2] * audio + [0] * len(grid))
    rows = torch.arange(len(tags))
    return model, _usual(len(grid), 96, text, 5120) | {
        "audio_hidden_states": torch.randn(1, audio, 32),
        "timestep": torch.tensor([0.5, 0.6]),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": torch.cat([grid.new_zeros(text + audio, 3), grid]),
        **{f"{kind}_indices": rows[tags == tag] for tag, kind in enumerate(("video", "text", "audio"))},
    }
