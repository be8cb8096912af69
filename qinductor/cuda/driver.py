"""Load and launch kernels through CUDA's driver, on torch's current stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from qinductor import _torch
from qinductor.cuda import nvrtc
from qinductor.reporting import QinductorError


@cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(status: Any, *results: Any) -> Any:
    if status:
        raise QinductorError(
            f"qinductor: CUDA's driver answered {status.name}. The option `cuda_ops` turns this kernel off."
        )
    return results[0] if results else None


class Device:
    """Makes a device's context current. A thread may have none yet, since torch sets it up lazily."""

    def __init__(self, index: int) -> None:
        self._api = _api()
        self._context = _checked(*self._api.cuDevicePrimaryCtxRetain(_checked(*self._api.cuDeviceGet(index))))
        self._address = int(self._context)

    def is_current(self) -> bool:
        return int(self._api.cuCtxGetCurrent()[1]) == self._address

    def __enter__(self) -> None:
        _checked(*self._api.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        self._api.cuCtxPopCurrent()


class Function:
    """A kernel on one device. It takes one struct."""

    def __init__(self, source: str, name: str, index: int, threads: int, shared_bytes: int = 0) -> None:
        api = self._api = _api()
        self.device, self._index, self._block = Device(index), index, (threads, shared_bytes)
        with self.device:
            module = _checked(*api.cuModuleLoadData(nvrtc.cubin(source)))
            self._handle = _checked(*api.cuModuleGetFunction(module, name.encode()))
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(*api.cuFuncSetAttribute(self._handle, limit, shared_bytes))

    def resident_clusters(self, blocks: int) -> int:
        """How many clusters of so many blocks the device runs at once."""
        with self.device:
            return _checked(
                *self._api.cuOccupancyMaxActiveClusters(self._handle, _config(blocks, *self._block, 0))
            )

    def launch(self, blocks: int, arguments: bytes) -> None:
        self.prepare(blocks, arguments, _torch.raw_stream(self._index))()

    def prepare(self, blocks: int, arguments: bytes, stream: int) -> Callable[[], None]:
        """A launch that can be repeated at little cost."""
        device, pointer = self.device, ctypes.c_char_p(arguments)
        config = _config(blocks, *self._block, stream)
        start = partial(self._api.cuLaunchKernelEx, config, self._handle, ctypes.addressof(pointer), 0)
        start.arguments = pointer  # type: ignore[attr-defined]  # which must outlive it

        def launch() -> None:
            if device.is_current():
                _checked(*start())
            else:
                with device:
                    _checked(*start())

        return launch


@lru_cache(maxsize=1024)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """The kernel may start early, and must call ``follow_previous_kernel``."""
    api = _api()
    config, early = api.CUlaunchConfig(), api.CUlaunchAttribute()
    early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared_bytes, stream, [early], 1
    return config


def tensor_map(address: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> bytes:
    """TMA's description of an array of bytes. Dimensions go innermost first, and that one has no stride."""
    api = _api()
    encoded = api.cuTensorMapEncodeTiled(
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        address,
        [*map(api.cuuint64_t, sizes)],
        [*map(api.cuuint64_t, strides)],
        [*map(api.cuuint32_t, box)],
        [api.cuuint32_t(1)] * len(sizes),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(*encoded).getPtr(), 128)
