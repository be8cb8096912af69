"""A Qwen3-30B-A3B decoder layer from transformers, with random weights: on a prompt, and decoding.

    python benchmarks/experts.py [--json profiles.json]

Without a GPU, a tiny layer is checked and nothing is timed.
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import torch
from harness import kernel_times, machine, microseconds, print_table, sqnr
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import qinductor

GPU = torch.cuda.is_available()
SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
TINY = SIZES | {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 16, "num_attention_heads": 4}
# One token reads 57 MB of a layer in 8 bits, so no weight is still in the L2 cache when it is needed again.
LAYERS = 4
# Any change of rounding sends a token near a tie to another expert, so the bound is for the median token.
LEAST_SQNR = 20
CONTENDERS = ("Inductor bf16", "qinductor", "quantize_")


def build(implementation: str, device: str) -> list[Any]:
    torch.manual_seed(0)
    sizes = SIZES if GPU else TINY
    config = qwen.Qwen3MoeConfig(**sizes, attn_implementation="sdpa", experts_implementation=implementation)
    with torch.device(device):
        layers = [qwen.Qwen3MoeDecoderLayer(config, 0).bfloat16().eval() for _ in range(LAYERS)]
    for weight in (x for layer in layers for x in layer.parameters() if x.dim() > 1):
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layers


def measure(contender: str, layers: list[Any], tokens: int) -> dict[str, Any]:
    torch.compiler.reset()
    config, device = layers[0].self_attn.config, layers[0].mlp.gate.weight.device
    x = torch.randn(1, tokens, config.hidden_size, device=device, dtype=torch.bfloat16)
    rope = qwen.Qwen3MoeRotaryEmbedding(config).to(device)(x, torch.arange(tokens, device=device)[None])
    expected, options = layers[0](x, position_embeddings=rope), {} if GPU else {"min_features": 0}
    if contender == "quantize_":
        layers = [qinductor.quantize_(copy.deepcopy(layer), **options) for layer in layers]
    how = {} if contender.endswith("bf16") else {"backend": "qinductor", "options": options}
    runs = [torch.compile(layer, fullgraph=True, **how) for layer in layers]

    def step() -> list[torch.Tensor]:
        return [run(x, position_embeddings=rope) for run in runs]

    added = ((y.float() - x)[0].cpu() for y in (step()[0], expected))
    result = {"sqnr_db": torch.tensor([*map(sqnr, *added)]).median().item()}
    if not result["sqnr_db"] > LEAST_SQNR:
        raise SystemExit(f"{contender} is wrong at {tokens} tokens: {result['sqnr_db']:.1f} dB")
    return result | ({"us": microseconds(step, 1) / LAYERS, "kernels": kernel_times(step)} if GPU else {})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="write every figure and kernel profile here")
    args, results = parser.parse_args(), {}
    # The batched form copies an expert's weights for each token, which no prompt has the memory for.
    for implementation, tokens in (("grouped_mm", 4096 if GPU else 40), ("grouped_mm", 1), ("batched_mm", 1)):
        layers = build(implementation, "cuda" if GPU else "cpu")
        results[f"{tokens}, `{implementation}`"] = {
            name: measure(name, layers, tokens) for name in CONTENDERS
        }
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    print(f"µs a layer (dB of the median token's output minus its input); {machine('transformers')}")
    cells = {
        key: [f"{x.get('us', torch.nan):.1f} ({x['sqnr_db']:.1f})" for x in own.values()]
        for key, own in results.items()
    }
    print_table(["Tokens", *CONTENDERS], [[key, *row] for key, row in cells.items()])


if __name__ == "__main__":
    main()
