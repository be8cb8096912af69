"""``compare``, ``plan`` and rounding with ``run``. Calibration and test data are always apart.

python benchmarks/quality.py rounding   # SmolLM2-135M and DINOv2-S in four bits, with and without `run`
python benchmarks/quality.py budgets    # three models: what plans for three budgets give on other inputs
python benchmarks/quality.py time       # `compare` on two steps of FLUX.1, with random weights. Needs a GPU
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from harness import machine, print_table, sqnr
from real_weights import DEVICE, by_definitions, divergence
from skimage import data
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import qinductor

LANGUAGE, VISION, ENCODER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "facebook/dinov2-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
LICENCES = Path("/usr/share/common-licenses")
# The photographs that scikit-image ships.
SEEN = ("coffee", "rocket", "camera", "coins", "grass", "brick", "immunohistochemistry", "hubble_deep_field")
UNSEEN = ("astronaut", "chelsea")


def tokens(model: str, text: str, rows: int, length: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False).input_ids
    return ids[0, : rows * length].view(rows, length).to(DEVICE)


def licences(*names: str) -> str:
    return "".join((LICENCES / name).read_text() for name in names)


def pictures(names: tuple[str, ...], side: int) -> torch.Tensor:
    images = (torch.from_numpy(getattr(data, name)()) for name in names)
    coloured = (x.permute(2, 0, 1) if x.dim() == 3 else x.expand(3, -1, -1) for x in images)
    batch = torch.cat(
        [F.interpolate(x[None] / 255, (side, side), mode="bilinear", antialias=True) for x in coloured]
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((batch - mean) / deviation).to(DEVICE)


def load(name: str) -> Any:
    kind, given = (AutoModelForCausalLM, {"use_cache": False}) if name == LANGUAGE else (AutoModel, {})
    return kind.from_pretrained(name, dtype=torch.float32, **given).to(DEVICE)


def in_four_bits(model: Any, scheme: str, inputs: torch.Tensor | None) -> Any:
    """On 8-bit GEMMs, by the ops' definitions."""
    model = copy.deepcopy(model)
    run = None if inputs is None else lambda: [model(x[None]) for x in inputs]
    return by_definitions(qinductor.quantize_(model, scheme=scheme, min_features=0, run=run), {})


def rounding(args: argparse.Namespace) -> None:
    language, vision, rows = load(LANGUAGE), load(VISION), []
    texts = tokens(LANGUAGE, licences("GPL-3"), 1, 2048), tokens(LANGUAGE, topics["specialnames"], 1, 2048)
    seen, unseen = tokens(LANGUAGE, licences("Apache-2.0", "MPL-2.0"), 4, 1024), pictures(UNSEEN, 504)
    logits, features = [language(ids).logits for ids in texts], vision(unseen)[0]
    for scheme in args.schemes:
        for given in (False, True):
            run = in_four_bits(language, scheme, seen if given else None)
            cells = [divergence(run(ids).logits, right) for ids, right in zip(texts, logits, strict=True)]
            run = in_four_bits(vision, scheme, pictures(SEEN, 504) if given else None)
            rows.append(
                [f"`{scheme}`" + ", with `run`" * given, *cells, f"{sqnr(run(unseen)[0], features):.1f}"]
            )
    print_table(["", "KL on the GPL-3", "KL on Python's manual", "DINOv2-S, dB"], rows)


def budgets(args: argparse.Namespace) -> None:
    texts, rows = (licences("Apache-2.0"), licences("GPL-3")), []
    for name, inputs, wanted in (
        (LANGUAGE, [tokens(LANGUAGE, text, 2, 128) for text in texts], (18, 22, 26)),
        (VISION, [pictures(names, 224) for names in (SEEN[:4], UNSEEN)], (15, 20, 25)),
        (ENCODER, [tokens(ENCODER, text, 4, 128) for text in texts], (20, 25, 30)),
    ):
        model, (seen, unseen) = load(name), inputs
        for budget in wanted if name in args.models else ():
            start = time.perf_counter()
            plan = qinductor.plan(model, lambda: model(seen), sqnr=budget)  # noqa: B023
            seconds, actual = time.perf_counter() - start, by_definitions(model, {"plan": plan})(unseen)[0]
            figures = plan.bits, plan.sqnr, sqnr(actual, model(unseen)[0])
            rows.append([name, budget, *(f"{figure:.1f}" for figure in figures), f"{seconds:.0f}"])
    print_table(
        ["Model", "Budget, dB", "Bits a weight", "Measured by `plan`, dB", "Other inputs, dB", "Time, s"],
        rows,
    )


def time_of_compare(args: argparse.Namespace) -> None:
    import denoisers

    model, inputs = denoisers.build("FLUX.1", DEVICE, tiny=DEVICE == "cpu")
    options, start = {"min_features": 0} if DEVICE == "cpu" else {}, time.perf_counter()
    steps = [inputs | {"timestep": inputs["timestep"] * share} for share in (2, 1)]
    print(qinductor.compare(model, lambda: [model(**step) for step in steps], **options))
    print(f"\n{time.perf_counter() - start:.0f} s")


@torch.no_grad()
def main() -> None:
    parts = {"rounding": rounding, "budgets": budgets, "time": time_of_compare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--schemes", nargs="+", default=["asym_w4a8_int8", "nvfp4"])
    parser.add_argument("--models", nargs="+", default=[LANGUAGE, VISION, ENCODER])
    args = parser.parse_args()
    print(machine("transformers"))
    parts[args.part](args)


if __name__ == "__main__":
    main()
