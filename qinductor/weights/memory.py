"""Memory for quantized copies, which gives way when anything else on the device needs it.

torch's allocator keeps a freed block for the stream that it was allocated on, and returns all such blocks to
the driver before it reports that memory has run out. So a copy lies in a freed block of a stream that nothing
else uses, and is allocated again, or *pinned*, only while a graph reads it. It is intact if the allocator has
returned nothing to the driver meanwhile. It should be filled again only if there is room for it.
"""

import ctypes
import threading
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch

# Of the memory that the process may use, this much is left free, for fragments and for other libraries.
_MARGIN = 0.03
# The same, for copies that cannot give way.
_WIDE_MARGIN = 0.125
# Smaller blocks would each take 2 MiB, and free too little to matter.
_SMALLEST = 1 << 20


class Memory:
    """Ordinary memory, which is kept for as long as this object is."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.bytes: Tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self.taken = size  # the bytes that are withheld from others

    def pin(self) -> object | None:
        """While the result lives, ``bytes`` may be used. That is another tensor if its values were lost.

        None if they were lost and there is no room.
        """
        return self

    def release(self) -> None:
        """Its copy is no longer wanted."""


def obtain(size: int, device: torch.device, *, yields: bool) -> Memory | None:
    """Memory that ``yields`` is refused if the device has no room to spare."""
    if not yields or device.type != "cuda" or size < _SMALLEST:
        return Memory(size, device)
    pool = _pool(device)
    if torch.cuda.get_allocator_backend() == "native":
        return pool.block(size)
    limit = pool.limit(torch.cuda.memory_reserved(device))
    has_room = torch.cuda.memory_allocated(device) + size < limit * (1 - _WIDE_MARGIN)
    return Memory(size, device) if has_room else None


def largest_block(device: torch.device) -> int:
    """Pinning costs the host tens of microseconds a block, and a pinned block cannot give way."""
    return torch.cuda.get_device_properties(device).total_memory // 64 if device.type == "cuda" else 0


class _Block(Memory):
    taken = 0

    def __init__(self, size: int, pool: "_Pool") -> None:
        self.size, self.pool, self.pins, self.address = size, pool, 0, 0
        self.generation: int | None = None  # the pool's, when it was last known to be intact
        self.readers: set[int] = set()  # streams
        stream = ctypes.c_void_p()
        with torch.cuda.device(pool.device):  # torch's own streams are shared out in turn
            torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(stream)))
        self.stream = torch.cuda.ExternalStream(stream.value, pool.device)

    def pin(self) -> object | None:
        pool = self.pool
        with pool.lock:
            if not self.pins and not self._allocate():
                return None
            self.pins += 1
            pool.pinned.add(self)
            self.readers.add(_torch.raw_stream(pool.device.index))
            return _Pin(self)

    def _allocate(self) -> bool:
        pool = self.pool
        if self.generation != pool.generation and not pool.has_room(self.size):
            return False
        try:
            address = _torch.allocate(self.size, pool.device.index, self.stream.cuda_stream)
        except torch.OutOfMemoryError:
            self.generation = None
            return False
        pool.refresh()  # only now, since another thread may have run out of memory
        if (self.generation, self.address) == (pool.generation, address):
            return True
        if self.generation is not None and not pool.has_room(self.size, is_reserved=True):
            _torch.free(address)
            self.generation = None
            return False
        pool.held += self.size
        self.generation, self.address = pool.generation, address
        self.bytes = _torch.bytes_at(address, self.size, pool.device)
        return True

    def unpin(self) -> None:
        with self.pool.lock:
            if self.pool.is_expandable and not torch.cuda.is_current_stream_capturing():
                # Before it unmaps such memory, the allocator waits for the block's own stream alone.
                self.stream.wait_stream(torch.cuda.current_stream(self.pool.device))
            self.pins -= 1
            if not self.pins:
                self.pool.pinned.discard(self)
                _torch.free(self.address)

    def release(self) -> None:
        self.pool.spare.append(self)


class _Pin:
    def __init__(self, block: _Block) -> None:
        self._block = block

    def __del__(self) -> None:
        self._block.unpin()


class _Pool:
    """The blocks on one device, and how much room they may take."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.blocks: list[_Block] = []
        self.spare: list[_Block] = []
        self.pinned: set[_Block] = set()
        self.is_expandable = torch.cuda.get_allocator_backend() == "native" and any(
            segment["is_expandable"] for segment in torch.cuda.memory_snapshot()
        )
        self.generation = -1  # how often the allocator has returned memory to the driver
        self.shortages = -1  # how often it did so because memory ran out
        self.reserved = self.held = 0  # in all, and by intact blocks
        self.need = 0  # the most that everything else has taken
        self._asked_at, self._memory = (-1, -1), (0, 0)

    def block(self, size: int) -> _Block:
        """Offloaded weights come and go on every step, and take turns in one block."""
        with self.lock:
            for block in self.spare:
                if block.size == size and not block.pins:
                    self.spare.remove(block)
                    if block.readers - {_torch.raw_stream(self.device.index)}:
                        torch.cuda.synchronize(self.device)
                    block.readers.clear()
                    return block
            self.blocks.append(_Block(size, self))
            return self.blocks[-1]

    def refresh(self) -> None:
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        self.reserved = statistics["reserved_bytes"]["all"]["current"]
        generation, shortages = statistics["num_device_free"], statistics["num_alloc_retries"]
        if generation != self.generation:
            if shortages == self.shortages or self.generation < 0:  # `empty_cache`: a new start
                self.need = 0
            elif self.held:  # the blocks were in the way, so from now on they take less
                self.need = max(self.need, self.limit(self.reserved) - self.held)
            self.generation, self.held = generation, sum(block.size for block in self.pinned)
            for block in self.pinned:
                block.generation = generation
        self.shortages = shortages

    def has_room(self, size: int, *, is_reserved: bool = False) -> bool:
        if torch.cuda.is_current_stream_capturing():
            return False
        self.refresh()
        self.need = max(self.need, self.reserved - self.held - size * is_reserved)
        return self.need + self.held + size <= self.limit(self.reserved) * (1 - _MARGIN)

    def limit(self, reserved: int) -> int:
        """What the process may use. The driver is slow to tell, so it is asked only after a change."""
        if self._asked_at != (reserved, self.generation):
            self._asked_at, self._memory = (reserved, self.generation), torch.cuda.mem_get_info(self.device)
        free, total = self._memory
        return min(reserved + free, int(total * torch.cuda.get_per_process_memory_fraction(self.device)))


@cache
def _pool(device: torch.device) -> _Pool:
    pool, enter = _Pool(device), torch.cuda.graph.__enter__

    @wraps(enter)
    def keeping_copies(graph: Any) -> None:
        """A capture starts by emptying the cache, and would then record the quantizing of every weight."""
        with pool.lock:
            pool.refresh()
            wanted = (block for block in pool.blocks if block not in pool.spare)
            pins = [block.pin() for block in wanted if block.generation == pool.generation]
            enter(graph)
            pool.refresh()
            pins.clear()

    torch.cuda.graph.__enter__ = keeping_copies  # type: ignore[method-assign]
    return pool
