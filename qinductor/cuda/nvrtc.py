"""Compile CUDA source to a cubin for sm_90a, once for all processes that share Inductor's cache folder."""

import contextlib
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from qinductor import _torch
from qinductor.reporting import QinductorError

_FOLDER = Path(__file__).with_name("sm90")
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++20", b"--device-as-default-execution-space")
_LOGGING = (b"--ptxas-options=--verbose", b"--diag-suppress=177")  # 177 is for unused constants
_OLDEST = (12, 4)
_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def why_unavailable() -> str | None:
    try:
        version = _version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC cannot be loaded through cuda-bindings ({str(error).splitlines()[0]})"
    return None if version >= _OLDEST else "NVRTC {}.{} is older than {}.{}".format(*version, *_OLDEST)


def _version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


@cache
def _files() -> dict[bytes, bytes]:
    return {file.name.encode(): file.read_bytes() for file in sorted(_FOLDER.glob("*.cu*"))}


@cache
def cubin(source: str) -> bytes:
    """A file appears whole or not at all, and ends in its checksum. A damaged one is made again."""
    key = hashlib.sha256(repr((source, _files(), _OPTIONS, _version())).encode()).hexdigest()
    path = Path(_torch.cache_dir(), "qinductor", f"{key}.cubin")
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if hashlib.sha256(saved[:-_DIGEST_BYTES]).digest() == saved[-_DIGEST_BYTES:]:
            return saved[:-_DIGEST_BYTES]
    binary, _ = build(source)
    with contextlib.suppress(OSError):  # without a cache, the next process compiles too
        _torch.write_atomic(str(path), binary + hashlib.sha256(binary).digest(), make_dirs=True)
    return binary


def build(source: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log with the registers and spills. The source may include our files."""
    from cuda.bindings import nvrtc

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(get_size(program)[1])  # never `bytes`: the whole process shares those of length 1
        get(program, buffer)
        return bytes(buffer)

    names, texts = zip(*_files().items(), strict=True)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"qinductor.cu", len(names), texts, names)
    try:
        options = _OPTIONS + _LOGGING
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)[:-1].decode(errors="replace")
        if failed:
            hint = "With the option `cuda_ops` off, it is not needed."
            raise QinductorError(f"qinductor: NVRTC failed ({failed.name}). {hint}\n{log}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
