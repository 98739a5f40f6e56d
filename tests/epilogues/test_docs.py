"""The page on epilogues and its example run as they are printed."""

import re
import runpy

import pytest


def test_the_page(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "epilogues.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    shapes = [list(names[name].shape) for name in ("y", "h", "squares", "codes", "scales")]
    assert shapes == [[8, 512], [8, 256], [8], [8, 256], [8, 2]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example(pytestconfig, monkeypatch, capsys, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "epilogues.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"On {device}, the largest difference is 0.0")
