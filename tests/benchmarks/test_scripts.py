"""Each benchmark measures a small case, prints its table, and prints it again from its file."""

import importlib
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

from benchmarks import generation, harness, llama, moe_data
from benchmarks.moe_contenders import CONTENDERS
from packmul import runtime
from packmul.bench import peers
from packmul.bench.results import Cell, Results
from packmul.cli import app
from tests.models import tiny

ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs a command line, and returns the rows of its tables and the results that it saved."""
    monkeypatch.setitem(sys.modules, "humming", None)  # it compiles for many seconds

    def main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(f"benchmarks.{name}").main()
        return capsys.readouterr().out

    def run(line, *more):
        (name, *arguments), path = line.split(), tmp_path / "run.json"
        printed = main(name, *arguments, *more, "--save", path)
        assert main(name, "--load", path) == printed
        lines = [line for line in printed.splitlines() if line.startswith("| ")]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        return rows, Results.load(path, f"python -m benchmarks.{name}")

    return run


@pytest.fixture
def small_projections(monkeypatch):
    for name in harness.LLAMA_3_8B:
        monkeypatch.setitem(harness.LLAMA_3_8B, name, (64, 128))


@ON_BOTH
def test_formats(script, device):
    line = "formats --formats int4 Q4_K --shapes 64x256 --tokens 3 --device"
    (_, int4, q4_k), results = script(line, device)
    times = [results.where(format=name).mean("chained", "packmul") for name in ("int4", "Q4_K")]
    assert (int4[0], int4[2][:4], int4[3]) == ("int4", "1.00", "-")
    assert q4_k[2].startswith(f"{times[1] / times[0]:.2f}")


@ON_BOTH
def test_activations(script, device):
    line = "activations --modes int8-int8 --shapes 128x256 --tokens 3 --rounds 2 --device"
    (titles, row), results = script(line, device)
    ours, dense = (cell.figures["chained"] for cell in results.cells)
    assert titles == ["M", "us", "Over dense bf16"]
    assert row[2].startswith(f"{dense / ours:.2f}")


@ON_BOTH
def test_folded_activations(script, device):
    line = "activations --modes int4-folded --shapes 128x256 --tokens 3 --rounds 1 --device"
    (titles, _), _ = script(line, device)
    assert titles == ["M", "us", "Over dense bf16", "Over packmul without folding"]


@ON_BOTH
def test_host_time(script, device):
    line = "host_time --size 128 --burst 1 --rounds 1 --device"
    (_, dense, plain, *_), results = script(line, device)
    theirs, ours = (cell.figures["host"] for cell in results.cells[:2])
    assert (dense[2], plain[1:]) == ("1.00", [f"{ours:.1f}", f"{ours / theirs:.2f}"])


def test_a_failed_peer_fails_the_run_after_the_table(script, capsys):
    with pytest.raises(SystemExit, match="1"):
        script("activations --modes int4-fp8 --shapes 64x128 --tokens 1 --rounds 1 --device cpu")
    printed = capsys.readouterr()
    assert "| Over dense bf16 | Over packmul in 16 bits |" in printed.out
    assert "Failed: Humming failed for" in printed.err


@ON_BOTH
def test_epilogues(script, small_projections, monkeypatch, device):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (_, row), results = script("epilogues --projections o --tokens 3 --device", device)
    plain, *others = (cell.figures["chained"] for cell in results.cells)
    assert row == ["o", "3", f"{plain:.1f}", *(f"{time / plain:.3f}" for time in others)]
    assert len(others) == 4


@ON_BOTH
def test_gradients(script, small_projections, device):
    line = "gradients --parts projections --tokens 8 --rounds 1 --device"
    (_, four, gated), results = script(line, device)
    assert (four[0], gated[0]) == ("All four", "gate_up with SwiGLU")
    forward = results.where(**{"pass": "forward"}).cells
    ours = [c for c in forward if c.name == "packmul" and c.case["layer"] in harness.LLAMA_3_8B]
    assert four[2].startswith(f"{sum(cell.figures['chained'] for cell in ours):.0f} / ")
    assert (four[5] == "-") == (device == "cpu")


@ON_BOTH
def test_moe(script, monkeypatch, device):
    small = moe_data.MODELS["gpt-oss"]._replace(experts=4, top_k=2, hidden=128, intermediate=64)
    monkeypatch.setitem(moe_data.MODELS, "gpt-oss", small)
    line = "moe --models gpt-oss --contenders packmul packmul-rounded --tokens 3 --rounds 1"
    rows, results = script(line, "--device", device)
    for name, (titles, row) in {"packmul": rows[:2], "packmul-rounded": rows[3:5]}.items():
        times = [cell.figures["chained"] for cell in results.cells if cell.name == name]
        assert (titles[2], row[:2]) == (f"{name}, us", ["gpt-oss", "3"])
        assert [*map(float, row[2].split("/"))] == pytest.approx(times, abs=0.06)


@ON_BOTH
def test_moe_in_block_fp8(script, monkeypatch, device):
    small = moe_data.MODELS["qwen3-fp8"]._replace(experts=4, top_k=2, hidden=256, intermediate=128)
    monkeypatch.setitem(moe_data.MODELS, "qwen3-fp8", small)
    line = "moe --models qwen3-fp8 --contenders packmul Humming --tokens 3 --rounds 1 --device"
    (_, row, *_), results = script(line, device)
    assert (row[:2], results.names) == (["qwen3-fp8", "3"], ["packmul"])


def test_the_experts_in_block_fp8_are_stored_in_blocks(simulate):
    model = moe_data.MODELS["qwen3-fp8"]._replace(experts=2, hidden=256, intermediate=256)
    layer = moe_data.random_layer(model, simulate("sm_90").device)
    batch = moe_data.Batch(None, None, None)
    _, *weights, _, _ = CONTENDERS["packmul"](layer, 1)["packmul"](batch, 0).timed.args
    assert [w._layout.arrangement for w in weights] == ["blocks", "blocks"]


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sm80(script, simulate, monkeypatch, device):
    def installed(w):
        seen.append(runtime.gpu_for(w.device).hardware.arch)
        return {"Marlin": (found := peers.installed(w))[peers.DENSE]} | found

    seen, device = [], simulate("sm_90").device if device == "sim" else device
    monkeypatch.setattr("timeit.repeat", lambda call, **_: [timeit.timeit(call, number=1)])
    for module in ("benchmarks.sm80", "packmul.bench.measure"):
        monkeypatch.setattr(f"{module}.installed", installed)
    (_, row), results = script("sm80 --shapes 64x128 64x256 --tokens 2 --device", device)
    assert ({*seen}, {*results.names}) == ({"sm_80"}, {"packmul", "Marlin"})
    ratios = [
        harness.speed_up(results.where(shape=shape), "chained", "Marlin")
        for shape in ("64x128", "64x256")
    ]
    assert row[3].startswith(f"{min(ratios):.2f}")


def test_quality(script, tmp_path, monkeypatch):
    def call(*command):
        done = CliRunner().invoke(app, [*map(str, command[3:])], catch_exceptions=False)
        return done.stdout

    monkeypatch.setattr("benchmarks.quality.call", call)  # to spare it new processes
    tiny.build().save_pretrained(model := tmp_path / "dense")
    tiny.save_tokenizer(model)
    (text := tmp_path / "text").write_text("w0 w1 " * 40 + "\n" + "w2 w3 " * 40)
    line = "quality --tokens 64 --calibration-tokens 4 --rows int[38].none --model"
    (_, int8, int3), results = script(line, model, text, "--folder", tmp_path)
    assert (int8[0], int3[0]) == ("`--format int8`", "`--format int3`")
    fine, coarse = (cell.figures for cell in results.cells)
    assert fine["bytes"] > coarse["bytes"]
    assert 0 < fine["kl_divergence"] < coarse["kl_divergence"]
    assert (tmp_path / "calibration.txt").read_text() == "w2 w3 w2 w3"


def test_generation_on_the_cpu(script, tmp_path):
    tiny.build().save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    line = "cpu_generation --variants int8 --tokens 2 --rounds 2 --threads 1 --model"
    (_, dense, int8), _ = script(line, tmp_path)
    assert (dense[3], int8[0]) == ("1.00 (1.00-1.00)", "int8")


@pytest.fixture
def small_models(monkeypatch):
    sizes = {"vocab_size": 32, "hidden_size": 128, "num_attention_heads": 8, "head_dim": 16}
    sizes |= {"intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    for kind, own in llama.SIZES.items():
        monkeypatch.setitem(llama.SIZES, kind, own | sizes)


@ON_BOTH
def test_a_lora_step(script, small_models, monkeypatch, device):
    """It includes bitsandbytes where that is installed."""
    monkeypatch.setattr("benchmarks.lora_step.SEQUENCE", 8)
    line = "gradients --parts step --blocks 2 --tokens 16 8 --rounds 1 --device"
    (_, *rows), results = script(line, device)
    assert [row[:3] for row in rows] == [
        [x, "2", m] for x in ("attention", "all") for m in ("8", "16")
    ]
    ours, dense, *_ = (cell.figures for cell in results.where(adapters="all", tokens=16).cells)
    assert rows[-1][4] == f"{dense['seconds'] / ours['seconds']:.2f}"
    assert ours["first_loss"] == pytest.approx(dense["first_loss"], rel=0.02)
    assert (rows[-1][5] == "-") == (device == "cpu")


@ON_BOTH
def test_generation(script, small_models, monkeypatch, device):
    monkeypatch.setattr(generation, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setitem(generation.CASES, "decode", generation.Case(1, 4, 3))
    rows, results = script(
        f"generation --variants int4 --cases decode --rounds 1 --device {device}"
    )
    assert (rows[0], rows[1][0]) == (["", "int4"], "Batch 1, tokens/s")
    assert float(rows[1][1]) > 0
    profiles = results.where(view="profile").cells
    assert [len(cell.figures) for cell in profiles] == [7] * (device == "cuda")


def test_a_peers_merged_layers_compute_what_the_separate_ones_do(small_models, monkeypatch):
    monkeypatch.setitem(llama.VARIANTS, "plain", ("llama", id))
    plain, merged = (llama.build(name, 2, torch.device("cpu")) for name in ("plain", "bf16"))
    ids = torch.arange(5)[None]
    torch.testing.assert_close(merged(ids).logits, plain(ids).logits)
    assert merged.model.layers[0].self_attn.q_proj.product == []


def test_runs_are_shown_together_only_if_their_setups_agree(script, tmp_path, capsys):
    paths = [tmp_path / "a.json", tmp_path / "b.json"]
    for path, device in zip(paths, ["H100", "A100"], strict=True):
        Results("python -m benchmarks.moe", {"device": device}, [Cell("a", {}, {})]).save(path)
    with pytest.raises(SystemExit, match="2"):
        script("moe --load", *paths)
    assert "these runs differ in their setup" in capsys.readouterr().err


@ON_BOTH
def test_calibration(script, small_models, monkeypatch, device):
    monkeypatch.setattr("packmul.models.calibration.data._SAMPLED_WINDOW", 8)
    for name in ("_TOKENS_ON_A_CPU", "_TOKENS_ON_A_GPU"):
        monkeypatch.setattr(f"packmul.models.calibration.data.{name}", (64, 64))
    (_, row), results = script("calibration --layers 2 --device", device)
    run = results.cells[0].figures
    assert 0 < run["seconds_before"] + run["block_seconds"] < run["seconds"]
    whole = run["seconds"] + 30 * run["block_seconds"] + 15 * run["seconds_before"]
    assert (row[0], row[3]) == ("int4", f"{whole / 60:.1f}")
