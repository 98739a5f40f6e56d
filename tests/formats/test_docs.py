"""The page on formats runs as it is printed, and its table is true."""

import re

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS


@pytest.fixture
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "formats.md").read_text(encoding="utf-8")


def test_the_examples_and_the_table_of_formats(page):
    names = {}
    with torch.random.fork_rng([]):
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([\d.]+) \| ([\d.]+)% \|$", page, re.MULTILINE)
    assert [name for name, _, _ in rows] == list(FORMATS)
    dense = names["dense"][:64]
    for name, bits, percent in rows:
        w = pm.quantize(dense, name)
        error = (w.dequantize(torch.float32) - dense).norm() / dense.float().norm()
        assert 8 * w.nbytes / w.numel() == pytest.approx(float(bits), abs=0.01), name
        assert 100 * float(error) == pytest.approx(float(percent), rel=0.02, abs=0.06), name
