"""FLUX.1-dev's blocks with an unfused rank-32 LoRA on every attention and MLP linear, against torchao FP8.

python benchmarks/lora.py
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flux import BLOCKS, block_arguments, block_update, build
from harness import kernel_times, machine, microseconds, print_table, sqnr
from peft import LoraConfig, inject_adapter_in_model
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

import qinductor

RANK, LEAST_SQNR = 32, 20
FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def adapted(block: Any, factors: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """A copy of the block, with these down and up factors at a strength of 0.8."""
    ranks = {name: len(down) for name, (down, _) in factors.items()}
    alphas = {name: 0.8 * rank for name, rank in ranks.items()}
    config = LoraConfig(target_modules=list(factors), rank_pattern=ranks, alpha_pattern=alphas)
    block = inject_adapter_in_model(config, copy.deepcopy(block)).eval()
    for name, (down, up) in factors.items():
        layer = block.get_submodule(name)
        layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data = down, up
    return block


def random_factors(block: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Their product is about half as large as the weight."""
    factors = {}
    for name, layer in block.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.startswith("norm"):
            n, k = layer.weight.shape
            down, up = (layer.weight.new_empty(shape).normal_() for shape in ((RANK, k), (n, RANK)))
            factors[name] = down * layer.weight.std(), up * 0.5 * RANK**-0.5
    return factors


def with_fused_qkv(block: Any, factors: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers would drop the LoRA in fusing, so it is fused too: three times the rank, the same product."""
    block, factors = copy.deepcopy(block), dict(factors)
    block.attn.fuse_projections()
    for fused, parts in FUSED.items():
        if hasattr(block.attn, fused):
            downs, ups = zip(*(factors.pop(f"attn.{part}") for part in parts), strict=True)
            factors[f"attn.{fused}"] = torch.cat(downs), torch.block_diag(*ups)
    return block, factors


def torchao_fp8(block: Any) -> Any:
    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(block, config, filter_fn=lambda module, name: name.endswith("base_layer"))
    return torch.compile(block)


def ours(block: Any, scheme: str) -> Any:
    return torch.compile(block, backend="qinductor", options={"scheme": scheme, "strict": True})


CONTENDERS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "Inductor bf16": lambda *both: torch.compile(adapted(*both)),
    "torchao FP8": lambda *both: torchao_fp8(adapted(*both)),
    "torchao FP8, fused QKV": lambda *both: torchao_fp8(adapted(*with_fused_qkv(*both))),
    "qinductor FP8": lambda *both: ours(adapted(*both), "fp8"),
    "qinductor INT8": lambda *both: ours(adapted(*both), "int8"),
    "quantize_ FP8": lambda *both: ours(
        qinductor.quantize_(adapted(*both), scheme="fp8", skip="norm*"), "auto"
    ),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--profile", action="store_true", help="print each contender's kernels")
    args = parser.parse_args()
    model, inputs = build([1, 1])
    cells: dict[str, list[str]] = {name: [] for name in CONTENDERS}
    ratios = []
    for kind, arguments in block_arguments(model, inputs).items():
        block = getattr(model, BLOCKS[kind])[0]
        factors, times = random_factors(block), {}
        exact = block_update(adapted(block, factors), arguments)
        assert sqnr(block_update(block, arguments), exact) < LEAST_SQNR - 5, "ignoring the LoRA would pass"
        for name, contender in CONTENDERS.items():
            torch.compiler.reset()
            run = contender(block, factors)
            if not (decibels := sqnr(block_update(run, arguments), exact)) > LEAST_SQNR:
                raise SystemExit(f"{name} is wrong on a {kind} block: {decibels:.1f} dB")
            times[name] = microseconds(partial(run, **arguments), 4)
            cells[name].append(f"{times[name]:.0f} ({decibels:.1f})")
            if args.profile:
                print(name, kind, *kernel_times(partial(run, **arguments)).items(), sep="\n  ")
        best = min(time for name, time in times.items() if name.startswith("torchao"))
        ratios.append(f"{best / times['qinductor FP8']:.3f}")
    print(f"µs (dB of the output minus the input, to float); {machine('diffusers', 'peft', 'torchao')}")
    rows = [[name, *row] for name, row in cells.items()]
    print_table(["", *BLOCKS], [*rows, ["Speed-up of FP8 over the faster torchao", *ratios]])


if __name__ == "__main__":
    main()
