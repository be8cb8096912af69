"""A Llama-3-8B decoder layer from transformers, with random weights: on a prompt, and decoding.

python benchmarks/llama.py [--json profiles.json]
"""

import argparse
import copy
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import kernel_times, machine, microseconds, print_table, sqnr
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer, LlamaRotaryEmbedding

CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    attn_implementation="sdpa",
)
# Each is 218 MB in 8 bits, so no weight is still in the L2 cache when it is needed again.
LAYERS = 4
LEAST_SQNR = 20
# New tokens, and the tokens before them in the cache.
WORKLOADS = {"4096": (4096, 0), "16": (16, 0), "1": (1, 0), "1 after 1024": (1, 1024)}


class FullCache:
    """A static cache whose last place takes the new token."""

    def __init__(self, past: int) -> None:
        self.keys, self.values = (
            torch.randn(1, 8, past + 1, 128, device="cuda").bfloat16() for _ in range(2)
        )

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def torchao_fp8(layer: Any) -> Any:
    layer = copy.deepcopy(layer)
    quantize_(
        layer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    )
    return torch.compile(layer)


def qinductor(layer: Any, scheme: str) -> Any:
    return torch.compile(layer, backend="qinductor", options={"scheme": scheme, "strict": True})


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "Inductor bf16": torch.compile,
    "torchao FP8": torchao_fp8,
    **{f"qinductor {scheme}": partial(qinductor, scheme=scheme) for scheme in ("fp8", "int8", "fp8_block")},
}


def measure(name: str, layers: list[Any], tokens: int, past: int) -> dict[str, Any]:
    torch.compiler.reset()
    x = torch.randn(1, tokens, CONFIG.hidden_size, device="cuda", dtype=torch.bfloat16)
    rope = LlamaRotaryEmbedding(CONFIG).cuda()(x, torch.arange(past, past + tokens, device="cuda")[None])
    cache = (
        "cache" if "cache" in inspect.signature(LlamaDecoderLayer.forward).parameters else "past_key_values"
    )
    arguments = [{"position_embeddings": rope, cache: FullCache(past) if past else None} for _ in layers]
    runs = [partial(CONTENDERS[name](layer), **given) for layer, given in zip(layers, arguments, strict=True)]

    def step() -> None:
        hidden = x
        for run in runs:
            hidden = run(hidden)

    decibels = sqnr(runs[0](x).float() - x, layers[0](x, **arguments[0]).float() - x)
    if not decibels > LEAST_SQNR:
        raise SystemExit(f"{name} is wrong at {tokens} tokens: {decibels:.1f} dB")
    step()
    return {"us": microseconds(step, 1) / LAYERS, "sqnr_db": decibels, "kernels": kernel_times(step)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write every figure and kernel profile here")
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER"
    )
    parser.add_argument("--tokens", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [LlamaDecoderLayer(CONFIG, 0).bfloat16().eval() for _ in range(LAYERS)]
    results: dict[str, dict[str, Any]] = {name: {} for name in args.only}
    for tokens in args.tokens:
        for name in args.only:
            results[name][tokens] = measure(name, layers, *WORKLOADS[tokens])
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    print(f"µs a layer (dB of its output minus its input); {machine('transformers', 'torchao')}")
    print_table(
        ["Tokens", *args.tokens],
        [
            [name, *(f"{r['us']:.1f} ({r['sqnr_db']:.1f})" for r in row.values())]
            for name, row in results.items()
        ],
    )


if __name__ == "__main__":
    main()
