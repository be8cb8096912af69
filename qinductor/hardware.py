"""What a device can run."""

import importlib.util
import re
from dataclasses import dataclass
from functools import cache

import torch

# Triton's INT8 GEMM can hang AMD cards before this release.
_ROCM_INT8_TRITON = (3, 7)
# Before this one, it emulates block scaling on sm_121, and cannot compile NVFP4 there.
_SM_121_BLOCK_SCALING_TRITON = (3, 7)


@dataclass(frozen=True)
class Target:
    """A kind of device, named as its compiler names it: ``sm_90``, ``gfx942``, ``cpu``."""

    name: str
    processors: int = 1
    shared_memory: int = 1 << 30  # bytes that one program may use
    triton: tuple[int, int] | None = None

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability times ten; 0 for other makers."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def gfx(self) -> int:
        """AMD's architecture number, which is hexadecimal (``gfx90a``); 0 for other makers."""
        return int(self.name[3:], 16) if self.name.startswith("gfx") else 0

    @property
    def is_gpu(self) -> bool:
        return bool(self.sm or self.gfx)

    @property
    def is_untried(self) -> bool:
        """Whether the kernels have only been compiled for such a card, and never run on one."""
        return self.is_gpu and self.sm != 90

    @property
    def is_rdna(self) -> bool:
        """Whether it is one of AMD's consumer cards."""
        return 0x1000 <= self.gfx < 0x1250

    @property
    def warp_size(self) -> int:
        return 64 if 0 < self.gfx < 0x1000 else 32

    @property
    def has_tma(self) -> bool:
        """Whether the persistent GEMM applies. Its tiles are Hopper's."""
        return self.sm == 90

    @property
    def fp8(self) -> torch.dtype | None:
        """The e4m3 type that the device multiplies, if any."""
        if self.gfx == 0x942:
            return torch.float8_e4m3fnuz
        if self.sm >= 89 or self.gfx == 0x950 or self.gfx >= 0x1200 or self.name == "cpu":
            return torch.float8_e4m3fn
        return None

    def multiplies(self, codes: torch.dtype) -> bool:
        """Whether kernels can load, convert and multiply a type of codes."""
        return codes in (torch.int8, self.fp8) or (
            codes == torch.float8_e5m2 and self.fp8 == torch.float8_e4m3fn
        )

    @property
    def has_block_scaling(self) -> bool:
        """Whether matrix instructions apply the group scales of MX and NVFP4 themselves."""
        return self.sm >= 100 and not (
            self.sm == 121 and (self.triton or (0, 0)) < _SM_121_BLOCK_SCALING_TRITON
        )

    @property
    def has_fast_int8(self) -> bool:
        """Whether the card is known to multiply INT8 at least as fast as FP8.

        Data-centre parts are listed one by one, since sm_103 has had its INT8 cut and later ones may too.
        """
        nvidia = 80 <= self.sm <= 90 or self.sm in (100, 120, 121)
        return nvidia or self.gfx in (0x942, 0x950) or 0x1100 <= self.gfx < 0x1250

    @property
    def auto_scheme(self) -> str:
        """For linear layers: the more accurate of the fastest, which is rotated INT8 in a tie."""
        if self.name == "cpu" or (self.has_fast_int8 and not (self.fp8 and self._int8_gemm_can_hang)):
            return "int8"
        return "fp8" if self.fp8 else "none"

    def resolve(self, scheme: str, *, conv: bool = False) -> str:
        """What the option ``scheme`` means here, for a linear layer or a convolution."""
        if scheme != "auto":
            return scheme
        # All the pixels of a sample share one scale, which takes FP8's range.
        return "fp8" if conv and self.is_gpu and self.fp8 else self.auto_scheme

    @property
    def _int8_gemm_can_hang(self) -> bool:
        return bool(self.gfx and self.triton and self.triton < _ROCM_INT8_TRITON)

    @property
    def why_no_templates(self) -> str | None:
        """Why none of the Triton templates may be launched here."""
        if self.triton is None:
            return "Triton is not installed"
        if 0 < self.sm < 80 or 0x1000 <= self.gfx < 0x1100 or 0 < self.gfx < 0x90A:
            return f"Triton has no safe INT8 or bfloat16 matrix instructions on {self.name}"
        if not self.is_gpu and self.name != "cpu":
            return f"the templates are not written for {self.name}"
        return None

    def why_no_triton_gemm(self, dtype: torch.dtype) -> str | None:
        """Why the Triton GEMM may not be launched here on codes of ``dtype``."""
        if dtype == torch.int8 and self._int8_gemm_can_hang:
            return "on ROCm the Triton INT8 GEMM needs Triton {}.{} or newer".format(*_ROCM_INT8_TRITON)
        return self.why_no_templates


def triton_version() -> tuple[int, int] | None:
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    major, minor = re.findall(r"\d+", triton.__version__)[:2]
    return int(major), int(minor)


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type, triton=triton_version())
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared_memory = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block
    return Target(name, card.multi_processor_count, shared_memory, triton_version())
