"""The examples on these pages run as they are printed."""

import re

import pytest
import torch


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("experts", {"y": [5, 256], "z": [7, 256]}), ("activations", {"y": [8, 512], "z": [8, 64]})],
)
def test_the_page(pytestconfig, name, shapes):
    page, names = (pytestconfig.rootpath / "docs" / f"{name}.md").read_text(encoding="utf-8"), {}
    with torch.random.fork_rng([]):
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert {name: list(names[name].shape) for name in shapes} == shapes
