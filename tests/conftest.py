"""With a GPU, the kernel tests run on it. Without one, the same kernels run in Triton's interpreter."""

import itertools
import os
from dataclasses import replace

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores

import torch

GPU = torch.cuda.is_available()

for variable in [name for name in os.environ if name.startswith(("QINDUCTOR_", "INT8_TRITON_"))]:
    del os.environ[variable]

if not GPU:
    # Trust the CPU's flags for AVX: trying each extension out costs every process some seconds.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter

    interpreter.install()

pytest.register_assert_rewrite("helpers", "candidates")

import cuda_stand_in  # noqa: E402
from candidates import EachCandidate  # noqa: E402

from qinductor import hardware  # noqa: E402
from qinductor.autotune import timer  # noqa: E402
from qinductor.backend import backend  # noqa: E402
from qinductor.cuda.sm90 import gemm as cuda_gemm  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    backend.reset()  # torch resets only the backends that it has called, and `Rewriter` goes around ours
    torch.manual_seed(0)
    # Importing SDNQ raises Dynamo's limits, which must not outlast the test that imported it.
    config = torch._dynamo.config
    limits = {name: getattr(config, name) for name in ("recompile_limit", "accumulated_recompile_limit")}
    with torch.no_grad(), config.patch(limits):
        yield


@pytest.fixture
def pretend(monkeypatch):
    """Make every device look like the given target."""

    def set_target(target):
        monkeypatch.setattr(hardware, "target_of", lambda device: target)

    return set_target


@pytest.fixture
def kernels(pretend, monkeypatch):
    """The device on which the Triton templates run. The interpreter gets Hopper's choice of them."""
    monkeypatch.setattr("qinductor.lowerings.gemm._OUTRUN_BY_CUDA", ())  # so that tests reach every kernel
    if GPU:
        yield torch.device("cuda")
        return

    class Interpreted(hardware.Target):
        has_tma = True

    pretend(replace(Interpreted("cpu"), processors=3, shared_memory=232448, triton=hardware.triton_version()))
    # Nothing is timed here, so dynamic rows get two ranges, which are tried on the rows at hand.
    monkeypatch.setattr("qinductor.templates.gemm.row_limits", lambda *_: [64])
    monkeypatch.setattr("qinductor.lowerings.gemm._PROXY_BYTES", 0)
    with torch._inductor.config.patch(cpu_backend="triton", compile_threads=1):
        yield torch.device("cpu")


@pytest.fixture
def hopper(kernels, monkeypatch):
    """As `kernels`, with the CUDA GEMM. Without a GPU, a definition stands in for its launch."""
    why = cuda_gemm.why_unavailable(hardware.target_of(kernels) if GPU else hardware.Target("sm_90"))
    if why:
        pytest.skip(why)
    if not GPU:
        cuda_stand_in.install(monkeypatch)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield kernels


@pytest.fixture
def registered_ops_win(monkeypatch):
    """Each op is checked, and the last that gives the right result wins."""
    times = itertools.count(0, -1)
    monkeypatch.setattr(timer, "milliseconds", lambda *_: next(times))


@pytest.fixture
def row_kernels(kernels, monkeypatch):
    return EachCandidate(monkeypatch, calls=2)


@pytest.fixture
def gemm_kernels(kernels, monkeypatch):
    return EachCandidate(monkeypatch, calls=9 if GPU else 5)


@pytest.fixture
def tile_kernels(kernels, monkeypatch):
    """For the passes that need not hold whole rows."""
    return EachCandidate(monkeypatch, calls=3)
