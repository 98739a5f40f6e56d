"""The page on epilogues and its example run as they are printed."""

import runpy

import pytest

from tests import pages


def test_the_page():
    names = pages.run("docs/epilogues.md")
    shapes = [list(names[name].shape) for name in ("y", "h", "squares", "codes", "scales", "z")]
    assert shapes == [[8, 512], [8, 256], [8], [8, 256], [8, 2], [8, 128]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example(pytestconfig, monkeypatch, capsys, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "epilogues.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"On {device}, the largest difference is 0.0")
