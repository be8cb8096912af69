"""Device memory by its address."""

import torch

__all__ = ["address_of", "allocate", "bytes_at", "free"]


def allocate(size: int, device: int, stream: int) -> int:
    """``torch.cuda.caching_allocator_alloc``, at a fraction of its cost."""
    previous = torch._C._cuda_exchangeDevice(device)
    try:
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)


def free(address: int) -> None:
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """A tensor that does not own its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def address_of(tensor: torch.Tensor) -> int:
    """``data_ptr``, for reading: it leaves the copy-on-write mark in place."""
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()  # type: ignore[attr-defined]
