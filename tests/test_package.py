"""The package's shape: its layers, its import, and ``qinductor doctor``."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import without_interpreter

import qinductor
from qinductor import cli
from qinductor.ops import prims
from qinductor.templates import template

PACKAGE = Path(qinductor.__file__).parent
# A module imports from its own part of the package and from the rows below its own.
LAYERS = [
    {"__main__"},
    {"cli", "integrations", "quality"},
    {"backend", "functional"},
    {"autotune", "recompiles"},
    {"passes", "lowerings", "checkpoints"},
    {"inplace"},
    {"options", "weights", "modules", "spike"},
    {"plans"},
    {"templates", "layouts", "cuda"},
    {"ops", "hardware"},
    {"reporting", "logs"},
    {"_torch"},
]


def modules():
    for path in PACKAGE.rglob("*.py"):
        yield (
            path.relative_to(PACKAGE).parts[0].removesuffix(".py"),
            ast.parse(path.read_text(encoding="utf-8")),
        )


def names_used(tree):
    """Each dotted name that a module imports or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).split(".")


def test_imports_point_one_way():
    depth = {part: row for row, parts in enumerate(LAYERS) for part in parts}
    edges = {
        (part, name[1]) for part, tree in modules() for name in names_used(tree) if name[0] == "qinductor"
    }
    assert ("backend", "passes") in edges
    assert not [(a, b) for a, b in edges if a not in (b, "__init__") and depth[b] <= depth[a]]


def test_private_torch_names_pass_through_one_module():
    def is_private(name):
        return name[0] == "torch" and any(word.startswith("_") and not word.endswith("__") for word in name)

    assert {part for part, tree in modules() if any(map(is_private, names_used(tree)))} == {"_torch"}


def packages_imported(node, *, on_demand=False):
    """Each package from outside that a module imports, and whether only a function does."""
    names = []
    if isinstance(node, ast.Import | ast.ImportFrom):
        names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "importlib.import_module":
        names = [name.value for name in node.args if isinstance(name, ast.Constant)]
    for package in {name.partition(".")[0] for name in names} - {"qinductor", *sys.stdlib_module_names}:
        yield package, on_demand
    for child in ast.iter_child_nodes(node):
        yield from packages_imported(child, on_demand=on_demand or isinstance(node, ast.FunctionDef))


def test_exactly_the_packages_that_are_imported_are_declared():
    toml = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    imported = {found for _, tree in modules() for found in packages_imported(tree)}
    # Triton comes with torch, and each library's quantizer is imported only after that library.
    libraries = {"diffusers", "transformers"}
    assert {package for package, on_demand in imported if not on_demand} == required - {"gguf"} | {
        "triton",
        *libraries,
    }
    assert ("gguf", True) in imported  # a clone in ComfyUI installs nothing
    # The rest have an extra of their name, or are the libraries whose own models and nodes are being served.
    optional = {package for package, _ in imported} - required - project["optional-dependencies"].keys()
    assert optional == {"accelerate", "comfy", "diffusers", "matplotlib", "peft", "transformers", "triton"}


def test_each_primitive_has_a_device_function():
    in_cuda = re.findall(
        r"Fragment (\w+)\(Fragment", (PACKAGE / "cuda" / "sm90" / "prims.cuh").read_text(encoding="utf-8")
    )
    not_in_triton = set(prims.PRIMS) - set(template._device_functions(ptx=True))
    assert not_in_triton - set(in_cuda) == {"concat", "join", "as_row", "gather", "keep", "glu"}
    assert not_in_triton & set(in_cuda) == {"head_norm", "head_rope", "head_rope_matrix"}


def python(code, **environ):
    return subprocess.run(
        [sys.executable, "-c", code], env=without_interpreter(**environ), capture_output=True, text=True
    )


@pytest.mark.short
def test_the_backend_is_found_without_an_import_and_changes_no_setting():
    result = python("""if True:
        import sys, torch, torch._inductor.compile_fx
        def settings():
            configs = (torch._inductor.config, torch._dynamo.config, torch._functorch.config)
            return [repr(c.get_config_copy()) for c in configs], torch.get_float32_matmul_precision()
        layer, x = torch.nn.Linear(32, 32).requires_grad_(False), torch.randn(4, 32)
        stock = torch.compile(layer)(x)
        before = settings()
        assert "qinductor" not in sys.modules
        ours = torch.compile(layer, backend="qinductor", options={"min_features": 0})(x)
        assert not torch.equal(ours, stock)
        assert settings() == before
        torch.compiler.reset()
        assert torch.equal(torch.compile(layer)(x), stock)
    """)
    assert result.returncode == 0, result.stderr


def test_the_package_imports_from_beside_a_clone_of_its_name(tmp_path):
    (tmp_path / "qinductor").symlink_to(PACKAGE.parent)
    result = python(f"import os; os.chdir({str(tmp_path)!r}); from qinductor import ops, report; report()")
    assert result.returncode == 0, result.stderr


def test_doctor_tells_versions_and_the_scheme(capsys):
    assert cli.main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert "scheme 'auto' picks 'int8'" in printed


def test_doctor_names_a_bad_variable(capsys, monkeypatch):
    monkeypatch.setenv("QINDUCTOR_BLOCK_N", "100")
    assert cli.main(["doctor"]) == 1
    assert "Invalid: QINDUCTOR_BLOCK_N=100" in capsys.readouterr().out


@pytest.mark.short
def test_without_triton_or_a_compiler_import_works_and_doctor_names_them():
    code = """if True:
        import sys
        sys.modules["triton"] = None
        import qinductor.backend, qinductor.cli
        sys.exit(qinductor.cli.main(["doctor"]))
    """
    result = python(code, CXX="no-such-compiler")
    assert result.returncode == 1, result.stderr
    assert "Missing: Triton" in result.stdout, result.stderr
    assert "Missing: a C++ compiler" in result.stdout


def test_doctor_checks_a_block_and_fails_on_a_wrong_result(capsys, monkeypatch):
    assert cli.main(["doctor", "--check"]) == 0
    assert re.search(r"int8 +[\d.]+ +[\d.]+ +right", capsys.readouterr().out)
    monkeypatch.setattr("qinductor.cli.trials._LEAST_DECIBELS", 90)
    assert cli.main(["doctor", "--check"]) == 1
    assert "differs" in capsys.readouterr().out
