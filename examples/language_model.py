"""Quantize a pretrained language model with one line, and see what that did. Runs with or without a GPU."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qinductor

TEXT = (
    "A lighthouse keeper climbs the stairs every evening to light the lamp. The lens turns slowly, and its "
    "beam sweeps over the water, so that ships far out at sea can tell where the rocks are. In the morning "
    "she writes the weather in a log book, cleans the glass, and waits for the boat that brings her letters."
)


def timed(model: torch.nn.Module, ids: torch.Tensor) -> tuple[torch.Tensor, float]:
    """The model's log-probabilities, and the median milliseconds that they take once it is warm."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        logits = model(ids).logits
        if logits.is_cuda:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return logits[0].float().log_softmax(-1), statistics.median(times[3:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--scheme", default="auto", choices=["auto", "fp8", "int8"])
    args = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_cache=False).to(device)
    ids = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids.to(device)
    exact, float_ms = timed(model, ids)

    print("Compiling. The first time takes a few minutes; later runs find it in the cache.", flush=True)
    # This model's layers are narrower than those that are worth quantizing for speed.
    model = torch.compile(model, backend="qinductor", options={"scheme": args.scheme, "min_features": 0})
    quantized, quantized_ms = timed(model, ids)

    divergence = (exact.exp() * (exact - quantized)).sum(-1).mean()
    agreement = (exact.argmax(-1) == quantized.argmax(-1)).float().mean()
    print(f"\n{qinductor.report()}\n")
    print(f"Error against the float model, over {ids.shape[1]} tokens:")
    print(f"  KL divergence {divergence:.4f} nats a token; same top token {agreement:.0%} of the time")
    print(f"Time on {device}: float (eager) {float_ms:.1f} ms, quantized {quantized_ms:.1f} ms")
    if device == "cpu":
        print("  The CPU path is for trying things out. The speed-ups are on GPUs.")


if __name__ == "__main__":
    main()
