"""The time and private memory that ``from_pretrained`` takes to load 4 GB of bfloat16 in INT8. Needs Linux.

python benchmarks/pretrained.py
"""

import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from harness import fresh_process, machine, print_table

import qinductor

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 9, "num_key_value_heads": 8}
MODELS = {
    "diffusers": (diffusers.FluxTransformer2DModel, {"num_layers": 3, "num_single_layers": 7}),
    "transformers": (transformers.LlamaModel, {"config": transformers.LlamaConfig(**LLAMA, vocab_size=8192)}),
}


def private_bytes() -> int:
    """Without the pages of mapped files, which the system takes back when it needs them."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def save(library: str, folder: Path) -> None:
    kind, sizes = MODELS[library]
    with torch.device("meta"):
        model = kind(**sizes).bfloat16()
    noise = torch.randn(1 << 26).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(noise[: parameter.numel()])
    model.save_pretrained(folder)


def load(library: str, folder: Path) -> tuple[float, int]:
    config = qinductor.QinductorConfig(scheme="int8")
    samples, is_done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.002):
            samples.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model: Any = MODELS[library][0].from_pretrained(folder, dtype=torch.bfloat16, quantization_config=config)
    is_done.set()
    assert "layout=int8" in repr(model)
    return time.perf_counter() - start, max(*samples, private_bytes()) - samples[0]


def main() -> None:
    rows = []
    for library in MODELS:
        with tempfile.TemporaryDirectory() as name:
            for step in (save, load):
                with fresh_process(Path(name, "caches")) as process:
                    result = process.submit(step, library, Path(name)).result()
            size = sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
        rows.append([library, f"{size / 1e9:.2f}", f"{result[0]:.0f}", f"{result[1] / size:.2f}"])
    print(machine("diffusers", "transformers"))
    print_table(["", "File, GB", "Time, s", "Peak private memory, as a share of the file"], rows)


if __name__ == "__main__":
    main()
