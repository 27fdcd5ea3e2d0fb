"""Imports run one way, and the package needs neither Triton nor a GPU."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import isodelta

PACKAGE = Path(isodelta.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))

# A part may import itself and the parts of lower layers. "" is the package's public names.
FAMILIES = ["_delta", "_norm", "_conv", "_rope", "_linear"]
LAYERS = [
    ["_core"],
    FAMILIES,
    ["_fused"],
    ["cache", "distributed"],
    [""],
    ["compat"],
    ["nn"],
    ["integrations"],
    ["_warmup"],
    ["_tools"],
    ["__main__"],
]
# The same inside a family. Modules that are not named here come first.
FAMILY_LAYERS = [
    [],
    ["kernels"],
    ["staged"],
    ["cpu", "gpu", "portable"],
    ["hopper"],  # KDA's tuned backward keeps the portable sweeps
    ["cpu_backward"],
    ["split"],
    ["ops"],
    ["api"],
    ["slots", "pool", "mode"],
]


def layer(layers, name):
    return next((i for i, names in enumerate(layers) if name in names), 0)


def imports(module):
    """The dotted names that a module imports, at any depth of its code."""
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(source, target):
    """Both are paths inside the package, such as ("_delta", "cpu")."""
    if target[0] == "reference" or source[0] == "reference":
        return source[0] in ("reference", "_tools") and target[0] == "reference"
    if source[0] != target[0]:
        return layer(LAYERS, target[0]) < layer(LAYERS, source[0])
    if source[0] not in FAMILIES or len(target) < 2 or source[1] == target[1]:
        return True
    below, above = layer(FAMILY_LAYERS, target[1]), layer(FAMILY_LAYERS, source[1])
    return below == 0 or below < above


@pytest.mark.parametrize("module", [m for m in MODULES if m != Path("__init__.py")], ids=str)
def test_import_direction(module):
    parts = {m.parts[0].removesuffix(".py") for m in MODULES}
    source = module.with_suffix("").parts
    for name in imports(module):
        top, *target = name.split(".")
        if top == "isodelta":
            assert may_import(source, target if target and target[0] in parts else [""]), f"{module} imports {name}"
        elif source[0] == "reference":
            assert top == "torch" or top in sys.stdlib_module_names


def python(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), *sys.path])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)


def test_runs_without_triton():
    python("""
import sys
sys.modules["triton"] = None
import torch, isodelta
q, k, v = torch.randn(3, 1, 70, 2, 16)
g, beta = -torch.rand(1, 70, 2), torch.rand(1, 70, 2)
exact, _ = isodelta.reference.gated_delta_rule(q, k, v, g, beta)
torch.testing.assert_close(isodelta.gated_delta_rule(q, k, v, g, beta)[0], exact.float())
assert isodelta.fingerprint("cpu")
""")


def test_importing_touches_no_gpu_and_loads_no_kernel():
    python("""
import sys, torch, isodelta
assert not torch.cuda.is_initialized()
assert "isodelta._core.launch" not in sys.modules
""")
