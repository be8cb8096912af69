"""Accuracy on pretrained weights, with every block linear quantized.

python benchmarks/real_weights.py language   # SmolLM2-135M-Instruct: KL to the float model
python benchmarks/real_weights.py layouts    # the same in each stored layout, with and without 8-bit GEMMs
python benchmarks/real_weights.py vision     # DINOv2-S: the GPU's kernels against the ops' definitions
python benchmarks/real_weights.py strips     # DINOv2-S, GPT-2 and BERT: FP8 straight from GELU
"""

import argparse
import copy
import inspect
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import machine, photograph, print_table, sqnr
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import qinductor
from qinductor import lowerings, passes
from qinductor.ops import codes, fused, scale_groups
from qinductor.options import Options
from qinductor.templates.tiles import Pins

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {
    "int8": {"scheme": "int8"},
    "int8, not rotated": {"scheme": "int8", "rotate": False},
    "fp8": {"scheme": "fp8"},
    "fp8, promoted": {"scheme": "fp8", "fast_accum": False},
}
STORED = ("int8_tensorwise", "float8_e4m3fn", "mxfp8", "asym_w4a8_int8", "nvfp4", "mxfp4", "convrot_w4a4")
# Models with a GELU, and the names of the layers that follow it.
GELU_MODELS = {
    "facebook/dinov2-small": r"mlp\.fc2$",
    "openai-community/gpt2": r"mlp\.c_proj$",
    "google-bert/bert-base-uncased": r"\d\.output\.dense$",
}


def compiled(model: torch.nn.Module, options: dict[str, Any]) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend="qinductor", options={**options, "min_features": 0, "strict": True})


def layers_quantized() -> str:
    layers = qinductor.report().layers
    return f"{sum(layer.scheme is not None for layer in layers)} of {len(layers)}"


def language_model(args: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    name = args.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not args.text.is_file():
        raise SystemExit(f"{args.text} does not exist. Give a plain-text copy of the GPL-3 with --text.")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).to(DEVICE)
    ids = (
        AutoTokenizer.from_pretrained(name)(args.text.read_text(), return_tensors="pt")
        .input_ids[:, :2048]
        .to(DEVICE)
    )
    print(f"{name}, float32, {ids.shape[1]} tokens of {args.text.name}; {machine('transformers')}")
    return model, ids


def divergence(logits: torch.Tensor, expected: torch.Tensor) -> str:
    expected = expected.log_softmax(-1)
    return f"{(expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean().item():.4f}"


def language(args: argparse.Namespace) -> None:
    model, ids = language_model(args)
    expected, rows = model(ids).logits, []
    for recipe in args.recipes:
        actual = compiled(model, RECIPES[recipe])(ids).logits
        agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean().item()
        rows.append([recipe, layers_quantized(), divergence(actual, expected), f"{agreement:.1%}"])
    print_table(["", "Layers", "KL, nats a token", "Same top token"], rows)


def layouts(args: argparse.Namespace) -> None:
    model, ids = language_model(args)
    expected, rows = model(ids).logits, []
    for scheme in STORED:
        stored = qinductor.quantize_(copy.deepcopy(model), scheme=scheme, min_features=0)
        runs = (stored, by_definitions(stored, {}))
        rows.append([f"`{scheme}`", *(divergence(run(ids).logits, expected) for run in runs)])
    print_table(["Layout", "KL, float inputs", "KL, 8-bit GEMM"], rows)


class Recorder(torch.fx.Interpreter):
    """Runs a rewritten graph by the ops' definitions, and keeps each op's arguments and result."""

    def __init__(self, gm: torch.fx.GraphModule, calls: list[Any]) -> None:
        super().__init__(gm)
        self.calls = calls

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if target in fused.DEFINITIONS:
            # With one site for all, calls that are alike share a compilation.
            named = zip(inspect.signature(fused.DEFINITIONS[target]).parameters, args, strict=False)
            alike = [0 if name == "site" else list(x) if isinstance(x, list) else x for name, x in named]
            self.calls.append((target, alike, result))
        return result


def by_definitions(model: torch.nn.Module, options: dict[str, Any], calls: list[Any] | None = None) -> Any:
    def backend(gm: torch.fx.GraphModule, inputs: Any) -> Any:
        rewritten = passes.rewrite(gm, inputs, Options.read({**options, "min_features": 0}, {}))
        return rewritten.inputs.adapt(rewritten.gm if calls is None else Recorder(rewritten.gm, calls).run)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


def kernels_only(gm: torch.fx.GraphModule, inputs: Any) -> Any:
    run, chosen = lowerings.compile_graph(gm, inputs, {}, Pins())
    if any("definition" in kernel.choice for kernel in chosen.kernels.values()):
        raise SystemExit("The kernels need a GPU.")
    return run


def worst_row(actual: torch.Tensor, expected: torch.Tensor) -> float:
    signal, noise = expected.double().norm(dim=-1), (actual.double() - expected.double()).norm(dim=-1)
    return 20 * (signal / noise).log10().min().item()


@torch._dynamo.config.patch(recompile_limit=32)
def compare_ops(calls: list[Any]) -> list[str]:
    """The worst agreement of any call's kernel with its definition, on the very same arguments.

    End to end, one code that rounds the other way changes every later rounding, so two correct runs differ
    by nearly as much as either does from the float model.
    """
    kernel = torch.compile(lambda op, args: op(*args), backend=kernels_only, dynamic=False, fullgraph=True)
    equal, quantize, gemm = [], [], []
    for op, args, expected in calls:
        actual = kernel(op, args)
        if op is not fused.scaled_mm:
            equal.append((actual[0].float() == expected[0].float()).float().mean().item())
            quantize.append(worst_row(*(codes.float() * scales for codes, scales, *_ in (actual, expected))))
        else:
            gemm.append(worst_row(actual, expected))
    return [f"{min(equal):.2%}", f"{min(quantize):.1f}", f"{min(gemm):.1f}"]


def vision(args: argparse.Namespace) -> None:
    name = args.model or "facebook/dinov2-small"
    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    pixels = photograph().to(DEVICE, torch.bfloat16)
    exact, rows = model(pixels)[0], []
    for recipe in args.recipes:
        calls: list[Any] = []
        defined = by_definitions(model, RECIPES[recipe], calls)(pixels)[0]
        agreement = compare_ops(calls)
        actual = compiled(model, RECIPES[recipe])(pixels)[0]
        rows.append(
            [recipe, layers_quantized(), *agreement, *(f"{sqnr(y, exact):.1f}" for y in (actual, defined))]
        )
    print(f"{name}, bfloat16, one 504 x 504 photograph; {machine('transformers')}")
    ops = ["Codes equal", "quantize, dB", "scaled_mm, dB"]
    print_table(["", "Layers", *ops, "Kernels to float, dB", "Definitions to float, dB"], rows)


def gelu_in_groups(args: argparse.Namespace) -> None:
    """Each model in FP8, with either rule for the layers that follow a GELU. Rounding is done in hooks."""
    rows = []
    for name, after_gelu in GELU_MODELS.items():
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        if model.main_input_name == "pixel_values":
            inputs = photograph()
        else:
            ids = AutoTokenizer.from_pretrained(name)(args.text.read_text(), return_tensors="pt").input_ids
            inputs = ids[0, :4096].view(8, 512)
        exact, seen = model(inputs)[0], []
        layers = {
            path: layer
            for path, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        special = [layer for path, layer in layers.items() if re.search(after_gelu, path)]
        hooks = [layer.register_forward_hook(partial(compare_rules, seen=seen)) for layer in special]
        model(inputs)
        for hook in hooks:
            hook.remove()
        for layer in layers.values():
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(by_row(weight))
            layer.rule = by_row
            layer.register_forward_pre_hook(lambda layer, given: layer.rule(*given))
        whole = []
        for rule in (by_row, by_groups):
            for layer in special:
                layer.rule = rule
            whole.append(sqnr(model(inputs)[0], exact))
        *alone, shifted, largest = torch.tensor(seen).T
        pairs = ([decibels.mean() for decibels in alone], whole)
        cells = ["{:.1f} / {:.1f}".format(*pair) for pair in pairs]
        rows.append([name, f"{largest.max():.0f}", *cells, f"{shifted.mean():.2%}"])
    print(f"dB with one scale a row / by scale groups; {machine('transformers')}")
    print_table(["", "Largest value", "That rounding alone, dB", "Whole model, dB", "Groups shifted"], rows)


def by_row(x: torch.Tensor) -> torch.Tensor:
    rounded, scales = codes.quantize(x, scale_groups.CODES, codes.QuantSpec.filling(scale_groups.CODES))
    return rounded.float() * scales


def by_groups(x: torch.Tensor) -> torch.Tensor:
    rounded, scales = scale_groups.quantize(x, None)
    return rounded.float() * scales


def compare_rules(layer: Any, given: Any, exact: torch.Tensor, seen: list[list[float]]) -> None:
    (x,) = given
    exponents = scale_groups.split(x)[1]
    shifted = (exponents != exponents.amax(-2, keepdim=True)).float().mean()
    decibels = [sqnr(layer.forward(rule(x)), exact) for rule in (by_row, by_groups)]
    seen.append([*decibels, shifted.item(), x.abs().max().item()])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tasks = {"language": language, "layouts": layouts, "vision": vision, "strips": gelu_in_groups}
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", help="a folder or hub name to load instead")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), metavar="RECIPE")
    args = parser.parse_args()
    with torch.no_grad():
        tasks[args.task](args)


if __name__ == "__main__":
    main()
