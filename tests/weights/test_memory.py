"""Quantized copies are a cache: without room for one, its weight is quantized inside the call."""

import subprocess
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
from helpers import compiled, sqnr, without_interpreter
from torch import nn

import qinductor
from qinductor import layouts
from qinductor.layouts import Layout
from qinductor.layouts.weight import QuantizedWeight
from qinductor.templates import weights as kernel
from qinductor.weights import memory, store
from qinductor.weights.packs import Pack

MIB = 1 << 20


def chain(width, layers, **where):
    return nn.Sequential(*(nn.Linear(width, width, **where) for _ in range(layers))).requires_grad_(False)


def quantizations():
    return qinductor.report().quantizations


@pytest.mark.short
@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
def test_weights_without_a_copy_give_the_same_bits_and_pass_one_at_a_time(scheme, monkeypatch):
    model, x = chain(64, 4), torch.randn(64, 64)
    run, quantized, passed, alive = compiled(model, scheme=scheme), Pack.quantized, [], []
    with_copies = [run(x) for _ in range(2)]
    assert quantizations() == 4

    def counted(pack, inputs):
        alive.append(sum(codes() is not None for codes in passed))
        parts = quantized(pack, inputs)
        passed.append(weakref.ref(parts["codes"].untyped_storage()))
        return parts

    store.clear()
    monkeypatch.setattr(memory, "obtain", lambda *args, **kwargs: None)
    monkeypatch.setattr(Pack, "quantized", counted)
    assert all(torch.equal(result, run(x)) for result in with_copies)
    assert (len(alive), quantizations(), store._copies) == (8, 12, {})
    assert max(alive) <= 1


def test_a_long_graph_lets_go_of_each_block_after_its_last_use(monkeypatch):
    class Pin:
        pass

    def pin(self):
        counts.append(len(pins))
        pins.add(new := Pin())
        return new

    pins, counts = weakref.WeakSet(), []
    monkeypatch.setattr(memory.Memory, "pin", pin)
    compiled(chain(64, 4))(torch.randn(64, 64))
    assert (len(counts), len(pins)) == (4, 0)
    assert max(counts) <= 1


def test_packs_that_share_a_block_are_refreshed_apart(monkeypatch):
    monkeypatch.setattr(memory, "largest_block", lambda device: 10_000)
    model, x = chain(64, 3), torch.randn(8, 64)
    run = compiled(model)
    run(x)
    model[1].weight.neg_()
    assert sqnr(run(x), model(x)) > 35
    assert (len(store._copies), quantizations()) == (2, 4)


def test_cuda_graphs_need_lasting_copies_and_say_so_when_memory_runs_out(monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    model, x = chain(64, 2), torch.randn(8, 64)
    run = compiled(model, mode="reduce-overhead")
    before = run(x)
    model[1].weight.neg_()
    with monkeypatch.context() as patch:
        patch.setattr(Layout, "quantize", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError, match=r"quantizing '1'.*Compile without that `mode`"):
            run(x)
    model[1].weight.neg_()
    assert torch.equal(run(x), before)


@pytest.mark.parametrize(
    ("scheme", "width", "dtype"),
    [
        ("int8", 1280, torch.bfloat16),
        ("int8", 320, torch.float16),
        ("int8", 36, torch.float32),
        ("fp8", 130, torch.bfloat16),
    ],
)
def test_the_kernel_for_weights_agrees_with_the_layout(kernels, monkeypatch, scheme, width, dtype):
    if kernels.type == "cpu":  # Triton's interpreter takes only real tensors
        monkeypatch.setattr(kernel, "_ReadOnly", lambda tensor: tensor)
    matrices = [torch.randn(rows, width, device=kernels).to(dtype) for rows in (3, 2)]
    matrices[0][1], matrices[1][0, 5] = 0, 300
    matrices[1] = matrices[1].t().contiguous().t()
    layout = layouts.named(scheme).fitted(width, qinductor.hardware.Target("sm_90"), rotate=True)
    expected, parts = (
        QuantizedWeight.of(torch.cat(matrices), layout, kernels).parts,
        layout.empty(5, width, kernels),
    )
    kernel.quantize(matrices, parts["codes"], parts["scales"], layout.rotation)
    torch.testing.assert_close(parts["scales"], expected["scales"], rtol=2e-5, atol=0)
    differences = (parts["codes"].view(torch.int8).int() - expected["codes"].view(torch.int8).int()).abs()
    assert differences.max() <= 1
    assert differences.float().mean() < 0.01


@contextmanager
def room_for(size):
    """Beyond what is allocated now."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def large(monkeypatch):
    """A compiled model whose copies take 512 MiB, in eight blocks; its input, and its output."""
    monkeypatch.setattr(memory, "largest_block", lambda device: 65 * MIB)
    model = chain(4096, 32, device="cuda", dtype=torch.bfloat16)
    run, x = compiled(model, dynamic=True), torch.randn(200, 4096, device="cuda", dtype=torch.bfloat16)
    return run, x, run(x)


def quantized_by(run, x, expected, calls):
    """How many weights each call quantizes."""
    counts = []
    for _ in range(calls):
        before = quantizations()
        assert torch.equal(run(x)[: len(expected)], expected)
        counts.append(quantizations() - before)
    return counts


@pytest.mark.gpu
def test_copies_take_the_room_that_there_is(large):
    assert quantized_by(*large, 2) == [0, 0]
    with room_for(64 * MIB):
        assert quantized_by(*large, 3) == [32] * 3
    with room_for(350 * MIB):
        first, second, third = quantized_by(*large, 3)
        assert first == 32 > second == third > 0
    with room_for(1024 * MIB):
        assert quantized_by(*large, 3) == [32, 0, 0]


@pytest.mark.gpu
def test_copies_give_way_to_other_code_and_to_a_larger_input(large):
    run, x, expected = large
    with room_for(800 * MIB):
        assert quantized_by(*large, 2) == [32, 0]
        torch.full((700 * MIB,), 255, dtype=torch.uint8, device="cuda")
        assert quantized_by(*large, 1) == [32]
    with room_for(800 * MIB):
        assert quantized_by(*large, 2) == [32, 0]
        quantized_by(run, x.repeat(80, 1), expected, 3)
        shortages = torch.cuda.memory_stats()["num_alloc_retries"]
        assert quantized_by(run, x.repeat(80, 1), expected, 3)[-1] > 0
        assert torch.cuda.memory_stats()["num_alloc_retries"] == shortages


@pytest.mark.gpu
def test_a_users_own_cuda_graph_records_no_quantizing_and_keeps_its_copies(large):
    run, x, expected = large
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(x)
    assert quantizations() == 32
    torch.cuda.empty_cache()
    torch.full((1024 * MIB,), 255, dtype=torch.uint8, device="cuda")
    graph.replay()
    assert torch.equal(result, expected)


COMPILE_FOR_EACH_CARD = """
import torch, triton
from triton.backends.compiler import GPUTarget
from qinductor.templates import weights
from qinductor.templates.device.weights import quantize_rows

for card in [("cuda", sm, 32) for sm in (80, 89, 90, 120)] + [("hip", "gfx942", 64), ("hip", "gfx1100", 32)]:
    for width, floats, name in ((3072, torch.bfloat16, "bf16"), (15360, torch.float16, "fp16")):
        constants = weights.constants(width, floats, torch.int8, 256)
        options = {"num_warps": constants.pop("num_warps")}
        types = {"WEIGHT": f"*{name}", "CODES": "*i8", "SCALES": "*fp32", "first": "i32"}
        types |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(quantize_rows, types, constants)
        print(triton.compile(source, GPUTarget(*card), options).metadata.shared)
"""


@pytest.mark.targets
def test_the_kernel_for_weights_compiles_for_each_card():
    command = [sys.executable, "-c", COMPILE_FOR_EACH_CARD]
    shared_bytes = subprocess.check_output(command, env=without_interpreter(), text=True).split()
    assert [int(size) <= 65536 for size in shared_bytes] == [True] * 12
