"""A tiny model of each family that diffusers has, with one block of each kind, and its inputs."""

from functools import partial

import diffusers
import torch
from models import randomize, tiny_flux, tiny_flux_inputs
from torch.utils._pytree import tree_map_only

from benchmarks import denoisers

HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}


def flux():
    return tiny_flux(1, 1), tiny_flux_inputs(24)


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=32,
        axes_dims_rope=(8, 8, 8, 8),
        guidance_embeds=False,
        mlp_ratio=4.0,
        **HEADS,
    )
    return model, {
        "hidden_states": torch.randn(1, 24, 16),
        "encoder_hidden_states": torch.randn(1, 7, 32),
        "timestep": torch.rand(1),
        "img_ids": torch.randint(8, (24, 4)).float(),
        "txt_ids": torch.zeros(7, 4),
    }


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        joint_attention_dim=32,
        axes_dims_rope=(8, 12, 12),
        **HEADS,
    )
    return model, {
        "hidden_states": torch.randn(1, 24, 16),
        "encoder_hidden_states": torch.randn(1, 19, 32),
        "timestep": torch.rand(1),
        "img_shapes": [(1, 4, 6)],
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=32, ffn_dim=128, num_layers=1, rope_max_seq_len=16, **HEADS
    )
    return model, {
        "hidden_states": torch.randn(1, 4, 2, 6, 8),
        "encoder_hidden_states": torch.randn(1, 19, 32),
        "timestep": torch.tensor([500]),
    }


def sd3():
    """The last block has no output for the text, so there are two."""
    model = diffusers.SD3Transformer2DModel(
        sample_size=12,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
        **HEADS,
    )
    return model, {
        "hidden_states": torch.randn(1, 4, 8, 12),
        "encoder_hidden_states": torch.randn(1, 19, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([500]),
    }


def sdxl():
    model = diffusers.Transformer2DModel(
        in_channels=64, cross_attention_dim=32, use_linear_projection=True, **HEADS
    )
    return model, {"hidden_states": torch.randn(1, 64, 4, 6), "encoder_hidden_states": torch.randn(1, 19, 32)}


# Each block: its model, and its name there.
BLOCKS = {
    "FLUX.1 double": (flux, "transformer_blocks.0"),
    "FLUX.1 single": (flux, "single_transformer_blocks.0"),
    "FLUX.2 double": (flux2, "transformer_blocks.0"),
    "FLUX.2 single": (flux2, "single_transformer_blocks.0"),
    "Qwen-Image": (qwen_image, "transformer_blocks.0"),
    "Wan": (wan, "blocks.0"),
    "SD3": (sd3, "transformer_blocks.0"),
    "SDXL": (sdxl, "transformer_blocks.0"),
}


# Those of the benchmarks' other denoisers.
MORE_BLOCKS = {
    "Qwen-Image 2.1": "transformer_blocks.0",
    "Z-Image": "layers.0",
    "Krea 2": "transformer_blocks.0",
    "LTX-2": "transformer_blocks.0",
    "MiniMax H3": "transformer_blocks.0",
}


def block_of(family, dtype=torch.bfloat16):
    """A block, and the arguments and keywords that its own model calls it with."""
    build, name = BLOCKS.get(family) or (
        partial(denoisers.build, family, "cpu", True, dtype),
        MORE_BLOCKS[family],
    )
    model, inputs = build()
    block, calls = torch.nn.Module.to(randomize(model), dtype).get_submodule(name), []
    hook = block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model(
        **{k: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for k, x in inputs.items()}
    )
    hook.remove()
    return block, *calls[0]


def on(device, block, args, kwargs):
    """A block and its call, on a device."""
    if cache := kwargs.get("layer_cache"):
        cache.k, cache.v = cache.k.to(device), cache.v.to(device)
    return block.to(device), *tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))


def tiny_pipeline():
    """``FluxPipeline`` with every component but the tokenizers' vocabularies at its smallest."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["_", "a", "red", "fox"])}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", model_max_length=8
    )
    clip = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip |= {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0}
    t5 = {"vocab_size": 4, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.0).eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)).eval(),
        text_encoder_2=transformers.T5EncoderModel(
            transformers.T5Config(**t5, feed_forward_proj="gated-gelu")
        ).eval(),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        transformer=tiny_flux(1, 2),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, side=12, steps=2, output_type="latent", **more):
    arguments = {"height": side, "width": side, "num_inference_steps": steps, "max_sequence_length": 20}
    generator = torch.Generator().manual_seed(0)
    images = pipeline("a red fox", generator=generator, output_type=output_type, **arguments, **more).images
    return images.cpu()
