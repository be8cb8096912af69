"""One step of each model in denoisers.py: qinductor against its peers, and where the time goes.

    python benchmarks/step.py [--models Z-Image "Krea 2"] [--contenders ...] [--json results.json]

Each contender runs in a process of its own with empty caches, compiled block by block. Without a GPU, tiny
models are checked and nothing is timed.
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import denoisers
import peers
import torch
from harness import fresh_process, kernel_times, machine, print_table, sqnr, sustained
from torch.utils._pytree import tree_leaves

# A contender whose output is further than this from eager's is wrong, and is not timed.
LEAST_SQNR = 20
# The first that matches a kernel's name counts. Inductor names its own kernels after the ops around them.
KINDS = {
    "other": r"triton_(poi|red|per)_",
    "attention": r"attend|attention|(weigh|keep)_blocks|sdpa|flash|fmha",
    "GEMM": r"gemm|nvjet|cutlass|cublas|scaled_mm",
}


def ours(model: Any, **options: Any) -> None:
    tiny = {} if torch.cuda.is_available() else {"min_features": 0}
    model.compile_repeated_blocks(backend="qinductor", options=options | tiny)


CONTENDERS: dict[str, Callable[[Any], None]] = {
    "Inductor bf16": peers.inductor_bf16,
    "torchao FP8": peers.torchao_fp8,
    "SDNQ INT8": peers.sdnq_int8,
    "qinductor": ours,
    "qinductor FP8": partial(ours, scheme="fp8"),
    "qinductor modulation": partial(ours, modulation=True),
    "qinductor LoRA": ours,
    "qinductor Triton": partial(ours, cuda_ops=False),
    "qinductor INT8 attention": partial(ours, attention="int8"),
    "qinductor FP8 attention": partial(ours, attention="fp8"),
    "qinductor sparse": partial(ours, attention="int8"),
}


def add_lora(model: Any) -> None:
    """Unfused and of rank 32, on every linear layer of every block."""
    from peft import LoraConfig

    blocks = [(name, x) for name, x in model.named_modules() if type(x).__name__ in model._repeated_blocks]
    layers = [
        name
        for prefix, block in blocks
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, torch.nn.Linear)
    ]
    model.add_adapter(LoraConfig(r=32, lora_alpha=8, target_modules=layers, init_lora_weights=False))
    model.eval()


def in_a_sparse_step(step: Callable[[], Any], text_tokens: tuple[int, int]) -> Any:
    """With a quarter of the blocks kept, and no cache."""
    from qinductor import SpikeSchedule

    schedule = SpikeSchedule(switch_pct=0, tau=0, cap_pct=0.25, cache=False)
    schedule.start(1)
    with schedule.step(0, text_tokens=text_tokens):
        return step()


def by_kind(kernels: dict[str, tuple[int, float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name, (_, milliseconds) in kernels.items():
        total[next((kind for kind, form in KINDS.items() if re.search(form, name)), "other")] += milliseconds
    return total


@torch.no_grad()
def measure(name: str, contender: str, steps: int) -> dict[str, Any]:
    timed = torch.cuda.is_available()
    model, inputs = denoisers.build(name, "cuda" if timed else "cpu", tiny=not timed)
    if contender.endswith("LoRA"):
        add_lora(model)

    def dense_step() -> list[torch.Tensor]:
        return tree_leaves(model(**inputs, return_dict=False))

    expected, step = [x.cpu() for x in dense_step()], dense_step
    CONTENDERS[contender](model)
    if contender.endswith("sparse"):
        from qinductor.spike.pipelines import text_tokens

        text = text_tokens(model, inputs.get("encoder_hidden_states", inputs.get("cap_feats")))
        step = partial(in_a_sparse_step, dense_step, text or (0, 0))
    start = time.perf_counter()
    outputs = [x.cpu() for x in step()]
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    decibels = list(map(sqnr, outputs, expected))
    if not all(each > LEAST_SQNR for each in decibels):
        raise RuntimeError(f"{contender} is wrong on {name}: {decibels} dB")
    result["sqnr_db"] = min(decibels)
    if contender.startswith("qinductor"):
        from qinductor import report

        result["report"] = str(report())
    if timed and steps:
        result["step_ms"] = sustained(step, warmup=steps // 3, repeats=steps)
        result["kernels"] = kernel_times(step)
    return result


def row(name: str, contender: str, results: dict[str, Any]) -> list[str]:
    result = results[contender]
    warm = f" / {result['warm_start_s']:.1f}" if "warm_start_s" in result else ""
    cells = [name, contender, f"{result['sqnr_db']:.1f}"]
    if "step_ms" not in result:
        return cells + [""] * 7
    step, kinds = result["step_ms"], by_kind(result["kernels"])
    rival = results.get("torchao FP8")
    return [
        *cells,
        f"{step['median']:.1f} ({step['min']:.1f} to {step['max']:.1f})",
        f"{rival['step_ms']['median'] / step['median']:.2f}" if rival else "",
        *(f"{kinds[kind]:.1f}" for kind in ("GEMM", "attention", "other")),
        f"{step['median'] - kinds.total():.1f}",
        f"{result['first_call_s']:.1f}{warm}",
    ]


def race(name: str, contenders: list[str], steps: int) -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        processes = {contender: fresh_process(Path(folder, contender)) for contender in contenders}
        second = fresh_process(Path(folder, "qinductor")) if "qinductor" in contenders else None
        for contender, process in processes.items():
            with process:
                results[contender] = process.submit(measure, name, contender, steps).result()
        if second:
            with second:
                warm = second.submit(measure, name, "qinductor", 0).result()
            results["qinductor"]["warm_start_s"] = warm["first_call_s"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    usual = ["Inductor bf16", "torchao FP8", "qinductor"]
    parser.add_argument("--models", nargs="+", choices=denoisers.DENOISERS, default=[*denoisers.DENOISERS])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--json", type=Path, help="write every figure, kernel profile and report here")
    args = parser.parse_args()
    results = {}
    for name in args.models:
        results[name] = race(name, args.contenders, args.steps)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    print(machine("diffusers", *["torchao"] * ("torchao FP8" in args.contenders)))
    header = ["Model", "", "dB", "Step, ms", "Against torchao", "GEMM", "Attention", "Other", "Idle"]
    rows = [row(name, contender, found) for name, found in results.items() for contender in found]
    print_table([*header, "First call, s"], rows)


if __name__ == "__main__":
    main()
