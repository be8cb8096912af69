"""The blocks that hold quantized copies, on a model of torch's caching allocator."""

import itertools
from unittest import mock

import pytest
import torch

from qinductor import _torch
from qinductor.weights import memory

LIMIT = 1000


class Allocator:
    """Each stream keeps its freed segment, and the driver hands the same address out again."""

    def __init__(self):
        self.others, self.frees, self.retries = 0, 0, 0
        self.segments, self.in_use = {}, set()

    @property
    def reserved(self):
        return self.others + sum(self.segments.values())

    def empty_cache(self):
        self.frees += len(self.segments.keys() - self.in_use)
        self.segments = {stream: size for stream, size in self.segments.items() if stream in self.in_use}

    def reserve(self, size):
        if self.reserved + size > LIMIT:
            self.retries += 1
            self.empty_cache()
        if self.reserved + size > LIMIT:
            raise torch.OutOfMemoryError

    def allocate(self, size, device, stream):
        if stream not in self.segments:
            self.reserve(size)
            self.segments[stream] = size
        self.in_use.add(stream)
        return stream

    def give_others(self, total):
        self.reserve(total - self.others)
        self.others = total

    def statistics(self, device):
        counts = {"num_device_free": self.frees, "num_alloc_retries": self.retries}
        return counts | {"reserved_bytes": {"all": {"current": self.reserved}}}


@pytest.fixture
def allocator(monkeypatch):
    allocator, streams = Allocator(), itertools.count(1)
    cuda = mock.MagicMock(
        memory_stats_as_nested_dict=allocator.statistics,
        mem_get_info=lambda device: (LIMIT - allocator.reserved, LIMIT),
        get_per_process_memory_fraction=lambda device: 1.0,
        is_current_stream_capturing=lambda: False,
        ExternalStream=lambda *_: mock.Mock(cuda_stream=next(streams)),
    )
    monkeypatch.setattr(memory, "torch", mock.Mock(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError))
    monkeypatch.setattr(_torch, "allocate", allocator.allocate)
    monkeypatch.setattr(_torch, "free", lambda address: allocator.in_use.remove(address))
    monkeypatch.setattr(_torch, "bytes_at", lambda *_: object())
    monkeypatch.setattr(_torch, "raw_stream", lambda device: 0)
    return allocator


def stepper(count):
    """A step pins each block in turn, and tells whether it was Kept, Filled or found No room."""
    pool = memory._Pool(torch.device("cuda", 0))
    blocks, filled = [pool.block(100) for _ in range(count)], {}

    def use(block):
        if block.pin() is None:
            return "N"
        known, filled[block] = filled.get(block), block.bytes
        return "K" if known is block.bytes else "F"

    return blocks, lambda: "".join(map(use, blocks))


def test_blocks_take_the_free_room_and_give_way_once(allocator):
    _, step = stepper(6)
    allocator.give_others(500)
    assert [step(), step()] == ["FFFFNN", "KKKKNN"]
    allocator.give_others(750)
    assert [step(), step(), step()] == ["FFNNNN", "KKNNNN", "KKNNNN"]
    assert (allocator.retries, allocator.in_use) == (1, set())


def test_emptying_the_cache_loses_all_but_pinned_blocks_and_is_a_new_start(allocator):
    blocks, step = stepper(3)
    allocator.give_others(700)
    assert step() == "FFN"
    pin, allocator.others = blocks[1].pin(), 0
    allocator.empty_cache()
    assert [step(), step()] == ["FKF", "KKK"]
    del pin
    assert not allocator.in_use


def test_a_passing_need_that_took_the_blocks_memory_leaves_them_less(allocator):
    _, step = stepper(6)
    allocator.give_others(300)
    counts = []
    for _ in range(6):
        counts.append(6 - step().count("N"))
        allocator.give_others(650)
        allocator.others = 300
    assert counts == [6, 5, 4, 3, 3, 3]
