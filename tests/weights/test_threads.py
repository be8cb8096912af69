"""One compiled model serves any number of threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import qinductor
from qinductor.weights import watch

THREADS = 8


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden, self.last = nn.Embedding(256, 64), nn.Linear(64, 64), nn.Linear(64, 256)
        self.last.weight = self.embedding.weight

    def forward(self, ids):
        return self.last(self.hidden(self.embedding(ids)).sin())


def count_wrong_results(calls, how):
    """Between rounds the weights change, so that the threads also race to quantize them."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if "marked" in how:
        watch._is_checksummed = lambda tensor: False
    model, options = Tied().to(device).requires_grad_(False), {"min_features": 0, "scheme": "int8"}
    run = torch.compile(model, backend="qinductor", options=options)
    if "apart" in how:  # the embedding is read by another graph than the one that is quantized
        model.embedding.register_forward_hook(torch.compiler.disable(lambda *_: None))
    inputs = [torch.randint(256, (24,), device=device) for _ in range(THREADS)]

    def negate():
        for parameter in model.parameters():
            parameter.data.neg_()

    expected = []
    for _ in range(2):
        expected.append([run(ids) for ids in inputs])
        negate()
    assert [layer.scheme for layer in qinductor.report().layers] == ["int8"] * 2

    def work(thread, sign):
        own_stream = device.type == "cuda" and thread % 2
        with torch.cuda.stream(torch.cuda.Stream()) if own_stream else nullcontext():
            results = (run(inputs[thread]) for _ in range(50))
            return int(sum((result != expected[sign][thread]).any() for result in results))

    wrong = 0
    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(calls // (50 * THREADS)):
            if device.type == "cuda":
                torch.cuda.synchronize()
            wrong += sum(pool.map(work, range(THREADS), [turn % 2] * THREADS))
            negate()
    return wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "how"), [(50_000, "default"), (10_000, "marked"), (10_000, "marked apart")]
)
def test_eight_threads_get_no_wrong_result_from_a_model_with_a_tied_weight(calls, how):
    """In a process of its own, since a race would corrupt the heap or hang."""
    done = subprocess.run(
        [sys.executable, __file__, str(calls), how], capture_output=True, text=True, timeout=900
    )
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["0"]), done.stderr


if __name__ == "__main__":
    print(count_wrong_results(int(sys.argv[1]), sys.argv[2]))
