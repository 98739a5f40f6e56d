"""What a user installs, and how much of it a new torch can break."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/packmul"

# The benchmarks' peers are others' kernels, which have no public names and serve no user's call.
MAY_USE_PRIVATE_NAMES = ("_torch.py", "epilogues/dynamo.py", "bench/peers.py")
# A module's own tables, and the methods that its subclasses override.
MEMBERS_OF_MODULE = {
    "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set",
    "_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs",
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks",
    "_apply", "_save_to_state_dict", "_load_from_state_dict",
}  # fmt: skip


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    assert wheel.endswith("py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert "packmul/py.typed" in names
    assert all(name.startswith("packmul") for name in names)

    script = """
import torch
def hooks():
    registry = torch.nn.modules.module._global_module_registration_hooks
    return torch.cuda.CUDAGraph.capture_begin, len(registry)
before = hooks()
import packmul as pm
assert hooks() == before, "importing alone must leave torch as it is"
x, w = torch.ones(1, 64), pm.quantize(torch.ones(2, 64), "int4")
assert hooks()[0].__wrapped__ is before[0] and hooks()[1] == before[1] + 1
print(pm.__file__, round(pm.linear(x, w)[0, 0].item()), "wgmma.mma_async" in pm.explain(x, w).ptx)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.decode().split() == [str(tmp_path / "site/packmul/__init__.py"), "64", "True"]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def sources():
    for path in sorted(SOURCE.rglob("*.py")):
        if not path.as_posix().endswith(tuple(f"/{name}" for name in MAY_USE_PRIVATE_NAMES)):
            yield path.relative_to(SOURCE).as_posix(), path.read_text("utf-8")


def private_torch_names(text):
    """Finds the paths under `torch` with a private part, however the file came by their start."""
    nodes, origins = list(ast.walk(ast.parse(text))), {}
    paths = set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            origins[alias.asname or alias.name] = path
            paths.add(path)
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("torch."):
            origins[ast.unparse(node.targets[0])] = ast.unparse(node.value)  # such as `aten`
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            start, *rest = ast.unparse(node).split(".")
            paths.add(".".join([origins.get(start, start), *rest]))
    return {p for p in paths if p.startswith("torch.") and any(map(is_private, p.split(".")))}


@pytest.mark.parametrize(
    "text",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.nn.modules.module import _global_forward_hooks",
        "import torch; torch.cuda._sleep(1)",
        "import torch.distributed as dist; dist._functional_collectives",
        "from torch import Tensor; Tensor._make_wrapper_subclass",
        "import torch; aten = torch.ops.aten; aten._to_copy",
    ],
)
def test_the_search_finds_each_way_to_reach_a_private_name(text):
    assert len(private_torch_names(text)) == 1


def test_private_names_of_torch_are_in_one_place():
    assert {name: found for name, text in sources() if (found := private_torch_names(text))} == {}


def test_only_the_listed_private_members_of_a_module_are_used():
    members = set(filter(is_private, dir(torch.nn.Module())))
    nodes = (node for _, text in sources() for node in ast.walk(ast.parse(text)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert used & members == MEMBERS_OF_MODULE
