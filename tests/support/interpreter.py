"""Let Inductor generate Triton code for CPU tensors, and Triton's interpreter run it faithfully."""

import dataclasses
import functools

import numpy as np
import torch


def pretend_triton_has_a_cpu_driver():
    """Must run before Inductor's code generators are imported, since they bind these names."""
    import torch.utils._triton

    torch.utils._triton.has_triton = lambda *args, **kwargs: True
    torch.utils._triton.triton_hash_with_backend = lambda: "cpu"

    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_cpu = lambda: None


def install():
    pretend_triton_has_a_cpu_driver()
    _round_like_the_hardware()
    _map_libdevice()
    _time_by_running_once()
    _patch_once_a_launch()
    _reduce_in_numpy()
    _skip_the_unread_overflow_check()
    _derive_each_type_once()


def _round_like_the_hardware():
    """The interpreter truncates to bfloat16, multiplies it wrongly, misrounds FP8, and lacks a dot."""
    import triton.language as tl
    from triton.runtime import interpreter

    from qinductor.ops.packing import ELEMENTS, Packing

    dtypes = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
        tl.float8e4b8: torch.float8_e4m3fnuz,
    }

    def convert_float(data, source, result, rounding_mode=None):
        bits = np.ascontiguousarray(data).view(f"int{source.primitive_bitwidth}").copy()
        values = torch.from_numpy(bits).view(dtypes[source]).float()
        if result.primitive_bitwidth == 8:
            values = values.clamp(torch.finfo(dtypes[result]).min, torch.finfo(dtypes[result]).max)
        bits = values.to(dtypes[result]).view(getattr(torch, f"int{result.primitive_bitwidth}"))
        return bits.numpy().view(f"uint{result.primitive_bitwidth}").reshape(data.shape)

    def create_dot(self, a, b, total, *precision):
        def widen(x):
            floating = x.dtype.scalar.is_floating()
            return convert_float(x.data, x.dtype.scalar, tl.float32).view(np.float32) if floating else x.data

        product = np.matmul(widen(a).astype(np.float64), widen(b).astype(np.float64))
        return interpreter.TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    def create_dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, *rest):
        def values(codes, scales):
            fp4 = codes.dtype.scalar == tl.uint8
            codes, scale_bytes = (
                torch.from_numpy(x.copy()).view(torch.uint8) for x in (codes.data, scales.data)
            )
            width = codes.shape[1] * (1 + fp4)
            group, mantissa = width // scale_bytes.shape[1], 0 if scales.dtype.scalar == tl.uint8 else 3
            form = Packing(width, *ELEMENTS["e2m1" if fp4 else "e4m3"][:3], group, mantissa)
            return form.values(codes, scale_bytes).numpy()

        total = rest[-1]
        product = values(a, a_scales) @ values(interpreter.TensorHandle(b.data.T, b.dtype), b_scales).T
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_numpy_2(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float = convert_float
    interpreter.InterpreterBuilder.create_dot = create_dot
    interpreter.InterpreterBuilder.create_dot_scaled = create_dot_scaled
    interpreter._patch_lang_tensor = patch_tensor_for_numpy_2
    np.seterr(all="ignore")


def _map_libdevice():
    """Inductor's own kernels call libdevice, which the interpreter lacks."""
    import triton.language as tl
    from torch._inductor.runtime.triton_helpers import libdevice
    from triton.runtime.interpreter import TensorHandle

    def elementwise(function):
        def call(*args):
            x = args[-1]
            data = function(*(torch.from_numpy(np.array(arg.handle.data)) for arg in args)).numpy()
            return tl.tensor(TensorHandle(data, x.dtype.scalar), x.type)

        return call

    for name in ("exp", "erf", "tanh", "rsqrt", "sqrt", "sin", "cos", "log", "pow"):
        setattr(libdevice, name, elementwise(getattr(torch, name)))
    libdevice.nearbyint = elementwise(torch.round)


def _time_by_running_once():
    """The autotuner runs each candidate on its own inputs, as on a GPU, but there is nothing to time."""
    from torch._inductor.runtime.benchmarking import Benchmarker
    from torch._inductor.select_algorithm import TritonTemplateCaller

    def run_once(self, function, *args, **kwargs):
        function()
        return 1.0

    TritonTemplateCaller.precompile = lambda self: None
    Benchmarker.benchmark_cpu = run_once


def _patch_once_a_launch():
    """The interpreter patches all of Triton's language again at each call of a device function."""
    from triton.runtime import interpreter

    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_for_a_new_module(function):
        if id(function.__globals__) in modules:
            return None
        modules.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_for_a_new_module
    interpreter.GridExecutor.__call__ = launch_afresh


def _reduce_in_numpy():
    """Inductor's ``amax`` and ``amin`` would be interpreted an element at a time. NumPy's keep a NaN too."""
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers
    from triton.runtime.interpreter import TensorHandle

    def reduction(function):
        def call(x, dim):
            data = np.asarray(function(x.handle.data, dim))
            kind = tl.block_type(x.dtype, list(data.shape)) if data.shape else x.dtype
            return tl.tensor(TensorHandle(np.atleast_1d(data), x.dtype), kind)

        return call

    triton_helpers.max2, triton_helpers.min2 = reduction(np.max), reduction(np.min)


def _skip_the_unread_overflow_check():
    """Each integer sum and product is repeated in 64 bits, for an assertion that only `debug` makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _derive_each_type_once():
    """Every interpreted operation would build its result's type, and a table of NumPy's types, anew."""
    import triton.language as tl
    from triton.runtime import interpreter

    initialize, np_dtype = tl.block_type.__init__, functools.cache(interpreter._get_np_dtype)
    blocks = {}

    def initialize_from_an_equal(self, element, shape):
        key = (element.name, *shape)
        if key not in blocks:
            initialize(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element)

    tl.block_type.__init__ = initialize_from_an_equal
    interpreter._get_np_dtype = lambda kind: np_dtype(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)
