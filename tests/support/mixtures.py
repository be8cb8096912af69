"""Tiny mixtures of experts from transformers."""

import torch
import transformers

_SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_SIZES |= {"vocab_size": 50, "num_experts_per_tok": 2, "initializer_range": 0.1}


def qwen3(implementation="grouped_mm", **changes):
    sizes = _SIZES | {"moe_intermediate_size": 32, "num_experts": 5} | changes
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation=implementation)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def gpt_oss(implementation="grouped_mm"):
    """Its banks are transposed, and have biases."""
    sizes = _SIZES | {"intermediate_size": 32, "num_local_experts": 5, "head_dim": 32}
    model = transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**sizes, experts_implementation=implementation)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def phi():
    sizes = _SIZES | {"intermediate_size": 32, "num_local_experts": 5}
    config = transformers.PhimoeConfig(**sizes, experts_implementation="grouped_mm")
    return transformers.PhimoeForCausalLM(config).eval()


def block_of(model):
    return model.model.layers[0].mlp


def first(result):
    return result[0] if isinstance(result, tuple) else result
