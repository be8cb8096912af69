"""Inductor's ``TritonTemplate``, taught to generate code for recipes and to bring along device functions."""

import ast
import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import sympy

from qinductor import _torch
from qinductor.templates.codegen import Array, Codegen

_FOLDER = Path(__file__).parent
_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals.update(zip=zip, prod=math.prod, named=lambda stem, numbers: [f"{stem}{n}" for n in numbers])


@cache
def _device_functions(ptx: bool) -> dict[str, str]:
    """The source of each device function, without comments. They are not imported: Triton may be absent."""
    files = sorted((_FOLDER / "device").glob("*.py"), key=lambda file: (file.stem == "ptx", file.stem))
    functions = {}
    for file in files if ptx else files[:-1]:
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
                functions[node.name] = ast.unparse(node)
    return functions


def _with_device_functions(kernel: str, ptx: bool) -> str:
    unused = dict(_device_functions(ptx))
    sources = [kernel]
    for source in sources:
        sources += [unused.pop(name) for name in re.findall(r"(?<![\w.])(\w+)\(", source) if name in unused]
    return "\n\n\n".join(sources) + "\n"


class _Source:
    """Stands where Inductor expects a Jinja template."""

    def __init__(self, file: str) -> None:
        self._template = _JINJA.get_template(file)

    def render(self, make_codegen: Callable[[str, bool, bool], Codegen], **names: Any) -> str:
        recipe = ast.literal_eval(names.get("RECIPE", "'None'"))
        codegen = make_codegen(recipe, names.get("OVERWRITES", False), names.get("WALKS_RECIPE", False))
        kernel = self._template.render(codegen=codegen, **names)
        return _with_device_functions(kernel, names["PTX"])


class _Kernel(_torch.TritonTemplateKernel):
    """Writes its output through a pointer, as TMA and whole rows need, instead of by ``store_output``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._register_extra_template_env_fns(self.make_codegen)

    def make_codegen(self, recipe: str, overwrites: bool, walks_recipe: bool) -> Codegen:
        """A kernel that ``overwrites`` stores to its first input, ``OUT``. Its own output is empty."""
        name = self.output_node.get_name()
        # Inductor drops an output that nothing reads, even if the kernel runs for its mutated inputs.
        own = "" if name in _torch.V.graph.removed_buffers else self.args.output(name)
        output = _array("OUT", self.input_nodes[0]) if overwrites else _array(own, self.output_node)
        return Codegen(recipe, self._input, output, self._show, walks_recipe)

    def _input(self, name: str) -> Array:
        return _array(name, self.named_input_nodes[name])

    def _show(self, expression: Any) -> str:
        expression = sympy.sympify(expression)
        text = _torch.texpr(self.rename_indexing(expression))
        return text if expression.is_Atom else f"({text})"


def _array(name: str, node: Any) -> Array:
    sizevars = _torch.V.graph.sizevars
    sizes = [sizevars.simplify(size) for size in node.get_size()]
    strides = [sizevars.simplify(stride) for stride in node.get_stride()]
    aligned = [sizes[-1] % 8 == 0 and _is_aligned(*dim) for dim in zip(sizes[:-1], strides, strict=False)]
    return Array(name, sizes, strides, [*aligned, False])


def _is_aligned(size: Any, stride: Any) -> bool:
    """Whether a stride is a multiple of 8 that Triton cannot see to be one, such as a view's dynamic stride.

    Without that knowledge it loads an element at a time, so it is worth a guard.
    """
    sizevars = _torch.V.graph.sizevars
    return size != 1 and stride.is_Symbol and sizevars.guard_or_false(sympy.Eq(_torch.Mod(stride, 8), 0))


class Template(_torch.TritonTemplate):
    """The kernel in ``<name>.py.jinja``. Among its choices' constants are ``PTX``, and any ``RECIPE``.

    ``label`` tells it from the op's other kernels in the report.
    """

    kernel_type = _Kernel

    def __init__(self, name: str, grid: Callable[..., tuple[Any, Any, Any]], label: str = "") -> None:
        file = f"{name}.py.jinja"
        text = (_FOLDER / file).read_text(encoding="utf-8")
        super().__init__(f"qinductor_{name}", _torch.SymbolicGridFn(grid), text)
        self.template, self.label = _Source(file), label
