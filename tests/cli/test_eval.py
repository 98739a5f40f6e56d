import json
import math
import re
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

import packmul as pm
from packmul.cli import main
from tests.checkpoints.conftest import _no_network  # noqa: F401  (a fixture)
from tests.models import tiny

IDS = torch.randint(3, len(tiny.WORDS), (100,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    dense = tiny.build(initializer_range=0.1)
    for layer in (dense.model.layers[1].self_attn.o_proj, dense.model.layers[1].mlp.down_proj):
        layer.weight.data /= 8  # so that the second block needs few bits
    dense.save_pretrained(folder / "dense")
    tiny.save_tokenizer(folder / "dense")
    pm.save(pm.load(folder / "dense", "cpu", format="int4"), folder / "int4")
    tiny.build(vocab_size=80).save_pretrained(folder / "other")
    tiny.build(vocab_size=32).save_pretrained(folder / "small")
    tiny.save_tokenizer(folder / "small")
    dense.save_pretrained(folder / "respelled")
    words = (folder / "dense" / "tokenizer.json").read_text()
    (folder / "respelled" / "tokenizer.json").write_text(re.sub(r'"w(\d)', r'"v\1', words))
    tiny.build("bert").save_pretrained(folder / "bert")
    (folder / "text").write_text(" ".join(tiny.WORDS[i] for i in IDS))
    (folder / "empty").write_text("\n")
    (folder / "short").write_text("w0 w1")
    (folder / "latin").write_bytes("déjà vu".encode("latin-1"))
    return folder


@pytest.fixture
def packmul(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PACKMUL_TRACEBACK", raising=False)

    def call(line, device="cpu"):
        monkeypatch.setattr(sys, "argv", ["packmul", *line.split(), "--device", device])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def report(packmul):
    def call(line, device="cpu"):
        status, out, err = packmul(f"eval {line} --json", device)
        assert status == 0, err
        return json.loads(out)

    return call


@torch.no_grad()
def predictions(model, windows):
    return torch.cat([model(ids[None]).logits[0, :-1] for ids in windows]).double().log_softmax(1)


def test_the_figures_are_those_of_their_definitions(report):
    found = report("int4 --against dense --text text --window 24 --tokens 90")
    windows, model = IDS[:90].split(24), pm.load("int4", "cpu")
    q = predictions(tiny.dequantized(model), windows)
    p = predictions(pm.load("dense", "cpu", dtype=torch.float32), windows)
    targets = torch.cat([ids[1:] for ids in windows])
    ours, theirs = (math.exp(cross_entropy(each, targets)) for each in (q, p))
    expected = {
        "predicted_tokens": 86,
        "bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "perplexity": ours,
        "reference_perplexity": theirs,
        "perplexity_ratio": ours / theirs,
        "kl_divergence": kl_div(q, p, reduction="batchmean", log_target=True).item(),
        "top_token_agreement": (q.argmax(1) == p.argmax(1)).double().mean().item(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < found["kl_divergence_error"] < found["kl_divergence"]


def test_a_format_scores_as_its_saved_model_does_on_the_same_samples(report):
    saved, fresh = (
        report(f"{how} --tokens 200") for how in ("int4 --against dense", "dense --format int4")
    )
    assert saved | {"model": "dense"} == fresh
    assert (fresh["text"], fresh["window"], fresh["predicted_tokens"]) == (None, 64, 4 * 62)
    flags = "--format mlp=int8,int4 --group-size 32 --zeros --skip o_proj --head int8"
    finer = report(f"dense {flags} --tokens 200")
    assert finer["kl_divergence"] < fresh["kl_divergence"] / 2


def test_it_calibrates_on_request(report):
    plain, calibrated = (
        report(f"dense --format int3 --text text {flags}") for flags in ("", "--calibration text")
    )
    assert calibrated["kl_divergence"] < plain["kl_divergence"] / 2


def test_a_model_agrees_with_itself(report):
    found = report("dense --against dense --text text --dtype bf16")
    assert (found["kl_divergence"], found["top_token_agreement"]) == (0, 1)


def test_a_perplexity_that_overflows_is_null(report, tmp_path):
    model = tiny.build()
    model.lm_head.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    found = report(f"{tmp_path} --against dense --text text")
    assert found["perplexity"] is found["perplexity_error"] is found["perplexity_ratio"] is None
    assert found["kl_divergence"] > 1000


def test_without_a_reference_it_shows_the_perplexity(packmul, report):
    found = report("dense --text text")
    assert "kl_divergence" not in found
    assert packmul("eval dense --text text")[1].splitlines() == [
        "Model       dense, 0.2 MB",
        "Text        text, 98 tokens predicted in windows of 64",
        f"Perplexity  {found['perplexity']:.2f} ± {found['perplexity_error']:.2f}",
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_shows_the_layers_that_cost_the_most(packmul, report, device):
    line = "dense --format layers.0.mlp.up_proj=int3,int8 --tokens 256 --layers"
    found = report(line, device)
    assert len(found["layers"]) == 14
    first, *others = (layer["kl_divergence"] for layer in found["layers"])
    assert first > 5 * sum(others) > 0
    lines = packmul(f"eval {line} --against-device cpu", device)[1].splitlines()
    assert lines[-10].split()[:2] == ["model.layers.0.mlp.up_proj", "int3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dense", "with no --text it needs a reference"),
        ("int4 --text text --layers", "with --layers it needs a reference"),
        ("dense --text empty", "--text is 'empty', which is empty"),
        ("dense --text short", "--text is too short: it has 2 tokens"),
        ("dense --text latin", "--text is 'latin', which is not UTF-8"),
        ("dense --text absent", "--text is 'absent', which cannot be read"),
        ("dense --text text --window 65", "context holds only 64"),
        ("dense --text text --zeros", "need a --format"),
        ("dense --text text --dtype int8", "--dtype is 'int8'"),
        ("dense --text text --calibration self", "need a --format"),
        ("dense --format lm_head=int8,int4", "error: format holds 'lm_head'"),
        ("int4 --against other", "a vocabulary of 64, and other one of 80"),
        ("respelled --against dense", "respelled and dense have different tokenizers"),
        ("small --text text", "the id 63, but the model's vocabulary has only 32"),
        ("small --format int4 --calibration text", "the tokenizer does not suit the model"),
        ("bert --format int4", "only models that continue text"),
        ("int4 --against int4 --layers", "the reference is quantized"),
        ("dense --against dense --layers", "no quantized layers"),
    ],
)
def test_bad_input_is_refused(packmul, line, message):
    status, out, err = packmul(f"eval {line}")
    assert (status, out) == (1, "")
    assert message in err


def mean_bits(folder):
    weights = [w for w in pm.load(folder, "cpu").parameters() if isinstance(w, pm.Weight)]
    parts = [(int(w.format[3:]) * w.numel(), w.unpack()["scales"].nbytes * 8) for w in weights]
    return sum(map(sum, parts)) / sum(w.numel() for w in weights)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bits_beats_one_format_of_that_size(packmul, report, tmp_path, device):
    status, out, err = packmul(f"quantize dense {tmp_path} --bits 4.25 --group-size 64", device)
    assert status == 0, err
    assert "Opens in: packmul, transformers, vLLM" in out
    assert 4.1 < mean_bits(tmp_path) <= 4.3
    mixed, uniform = (report(f"{m} --against dense --tokens 1024") for m in (tmp_path, "int4"))
    assert mixed["kl_divergence"] < 0.75 * uniform["kl_divergence"]


def test_bits_may_choose_the_head_too(packmul, tmp_path):
    status, out, err = packmul(f"quantize dense {tmp_path} --bits 5 --head auto --skip o_proj")
    assert status == 0, err
    model = pm.load(tmp_path, "cpu")
    assert f"of 12 layers, and {model.lm_head.weight.format} for the head" in out
    assert 4.5 < mean_bits(tmp_path) <= 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dense --bits nan", "--bits is nan; it must be from 2 to 16"),
        ("dense --bits 2.1", "int2 with its scales takes 2.3"),
        ("dense --bits 4 --format int4", "--bits and --format are both given"),
        ("dense --bits 4 --activations nvfp4", "take no nvfp4 activations"),
        ("dense --head auto", "--head is 'auto', which needs --bits"),
        ("dense --bits 4 --calibration short", "--calibration short is too short"),
        ("int4 --bits 4", "needs a dense model"),
        ("bert --bits 4", "only models that continue text"),
    ],
)
def test_bad_bits_are_refused(packmul, tmp_path, line, message):
    source, _, flags = line.partition(" ")
    status, out, err = packmul(f"quantize {source} {tmp_path / 'out'} {flags}")
    assert (status, out, message in err) == (1, "", True), err
    assert not (tmp_path / "out").exists()
