"""The examples in the README and on these pages run as they are printed, and the links hold."""

import re

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS, FloatFormat
from tests.models import tiny
from tests.pages import ROOT, examples, read, run
from tests.reference import normal

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("api", {"y": [8, 512]}),
        ("experts", {"y": [5, 256], "z": [7, 256]}),
        ("activations", {"y": [8, 512], "z": [8, 64]}),
    ],
)
def test_the_page(name, shapes):
    names = run(f"docs/{name}.md")
    assert {name: list(names[name].shape) for name in shapes} == shapes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_readme(monkeypatch, tmp_path, device):
    """A folder of the model's name comes before the hub, so a tiny model stands in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    tiny.build().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.save_tokenizer(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    names = run("README.md")
    assert names["AutoTokenizer"].from_pretrained("smollm2-int4").encode("w0 w1") == [3, 4]
    assert (names["y"].shape, names["h"].shape) == ((8, 2048), (8, 1024))
    expected = pm.quantize_model(tiny.build(), "int4").to(device)
    assert tiny.logits(names["model"]).equal(tiny.logits(expected))


def test_the_page_on_models(tmp_path, restoring_transformers):
    tiny.build().save_pretrained(tmp_path)
    pm.save(pm.quantize_model(tiny.build(), "int4", group_size=32), packed := tmp_path / "packed")
    assert run("docs/offloading.md", checkpoint=packed)["model"].generate(tiny.IDS).numel() > 5
    names = run("docs/models.md", dense_model=tmp_path, checkpoint=packed)
    assert names["y"].shape == (5, 128)
    assert isinstance(names["model"].model.layers[0].mlp.up_proj, pm.Linear)


def test_the_page_on_generating(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tiny.build().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.save_tokenizer(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert run("docs/generation.md")["ids"].shape == (1, 5 + 8)


def test_the_page_on_calibration(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tiny.build(num_hidden_layers=1).save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = run("docs/calibration.md")
    assert tiny.logits(pm.load("out")).equal(tiny.logits(names["model"]))
    assert names["mlp"][2].weight.format == "int3"


def test_one_line_adds_a_format(target, monkeypatch):
    format = eval(examples("docs/extending.md")[0], {"FloatFormat": FloatFormat})
    monkeypatch.setitem(FORMATS, format.name, format)
    w = pm.quantize(normal(32, 128, dtype=torch.bfloat16).to(target.device), format.name)
    x = torch.eye(128, dtype=torch.bfloat16, device=target.device)
    assert pm.linear(x, w).T.equal(w.dequantize())


def test_the_api_page_lists_every_public_name():
    rows = re.findall(r"^\| (`.*?`) \|.*\]\(.*\|$", read("docs/api.md").split("\n## ")[0], re.M)
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted([*pm.__all__, "PackmulConfig"])


def anchors(page):
    found = []
    for title in re.findall(r"^#+ (.*)", read(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        found.append(f"{slug}-1" if slug in found else slug)
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
