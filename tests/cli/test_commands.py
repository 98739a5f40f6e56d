"""bench, tune, explain, layout and doctor."""

import json
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import packmul as pm
from packmul import cli, hardware
from packmul.bench.results import Cell, Results
from packmul.formats import Quantized
from packmul.layouts import pictures
from packmul.layouts.tiles import TiledLayout, usual_arrangement
from packmul.tuning import tune as tuning
from tests.models import tiny

TABLE = Path(__file__).parents[1] / "planner" / "table_v1.json"


@pytest.fixture
def packmul(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        monkeypatch.setattr(sys, "argv", ["packmul", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        printed = capsys.readouterr()
        assert ending.value.code == status, printed
        return printed.out + printed.err

    return run


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_explain(packmul):
    line = "explain --shape 4096x14336 --tokens 20 --format int8 --activations fp16 --arch sm_89"
    summary = packmul(line)
    for part in ("M = 20", "N = 4096", "int8", "float16", "sm_89", "Runners-up", "barriers"):
        assert part in summary
    assert "packmul_mma(" in packmul(line, "--source")
    assert ".target sm_89" in packmul(line, "--ptx")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_explain_shows_the_kernel_of_the_backward_pass(packmul, simulate, arch):
    gpu = simulate(hardware.named(arch)).gpu
    x = torch.ones(3, 256, dtype=torch.bfloat16, requires_grad=True)
    y = pm.linear(x, pm.quantize(torch.ones(128, 256, dtype=torch.bfloat16), "int4"))
    y.backward(torch.ones_like(y))
    line = f"explain --shape 128x256 --tokens 3 --arch {arch} --backward"
    assert "N = 256, padded K = 128" in packmul(line)
    assert packmul(line, "--ptx") == f"{gpu.launches[-1].binary.ptx}\n"


@pytest.mark.parametrize(
    ("format", "activations", "arch", "instruction"),
    [
        ("int4", "fp8", "sm_89", "m16n8k32.row.col.f32.e4m3.e4m3"),
        ("int8", "int8", "sm_80", "m16n8k32.row.col.s32.s8.s8"),
        ("mxfp4", "mxfp8", "sm_121", "kind::mxf8f6f4.block_scale"),
        ("nvfp4", "nvfp4", "sm_80", "m16n8k16.row.col.f32.bf16.bf16"),
    ],
)
def test_explain_with_rounded_activations(packmul, format, activations, arch, instruction):
    line = f"explain --shape 512x512 --format {format} --activations {activations} --arch {arch}"
    assert f"makes {activations} activations" in packmul(line)
    assert instruction in packmul(line, "--ptx")


@pytest.mark.parametrize("command", ["explain --shape 64x64", "layout"])
def test_activations_must_suit_the_format(packmul, command):
    assert "like 'nvfp4'" in packmul(f"{command} --activations nvfp4", status=1)
    assert "bf16, fp16, fp8, int8, mxfp8" in packmul(f"{command} --activations fp4", status=1)


@pytest.mark.parametrize(
    ("format", "activations"),
    [
        *((format, None) for format in ("int3", "int4", "fp4", "nf4", "int8")),
        ("int4", "fp8"),
        ("int4", "fp8_folded"),
        ("mxfp4", "fp8"),
        ("mxfp4", "mxfp8"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_the_picture_shows_where_the_packer_puts_a_code(format, activations):
    scheme = pm.quantize(torch.ones(1, 128), format, activations=activations)._layout.scheme
    ones = [
        torch.ones(16, columns).to(dtype) for columns, dtype in scheme.group_parts(128).values()
    ]
    layout = TiledLayout(scheme, 16, 128, arrangement=usual_arrangement(scheme))
    where = pictures.places(scheme)
    assert len(set(where.values())) == 16 * 128
    for position in list(where)[::97]:
        codes, data = torch.zeros(16, 128).byte(), torch.zeros(layout.nbytes).byte()
        if scheme.folds:  # whose nibbles are 0 for +2, and 1 for +4
            codes += 10
        codes[position] += 1 + scheme.folds
        layout.write(data, 0, Quantized(codes, ones[0], None, *ones[1:]))
        lane, word, bit = where[position]
        chunks = data[: layout.weight_tile.code_bytes].view(torch.int32).split(128)
        assert chunks[word // 4].view(32, -1)[lane, word % 4] >> bit & 1


def test_layout(packmul):
    assert {"T31", "zeros", "bytes 0 to 511"} <= set(texts(packmul("layout --zeros")))
    assert "0:28" in texts(packmul("layout --format nvfp4 --activations nvfp4"))
    packmul("layout --format int8 -o tile.tex")
    assert Path("tile.tex").read_text().count(r"\filldraw") == 16 * 32 + 5
    assert "--force overwrites" in packmul("layout -o tile.tex", status=1)
    packmul("layout -o tile.tex --force")
    assert Path("tile.tex").read_text() == packmul("layout --latex")


@pytest.mark.parametrize(
    ("options", "kind"),
    [("", "kind::f16"), ("--format nvfp4 --activations nvfp4", "kind::mxf4nvf4.block_scale")],
)
def test_explain_for_blackwell(packmul, options, kind):
    line = f"explain --arch sm_100 --tokens 256 --shape 8192x8192 {options}"
    assert "Tensor memory" in packmul(line)
    assert f"tcgen05.mma.cta_group::2.{kind}" in packmul(line, "--ptx")


def test_doctor(packmul):
    report = packmul("doctor")
    assert "compiles" in report
    assert report.count("are exact") == 1 + torch.cuda.device_count()


def test_doctor_fails_on_wrong_numbers(packmul, monkeypatch):
    monkeypatch.setattr(sys.modules["packmul.cli.doctor"], "linear", lambda x, w, **_: x)
    assert "FAILED: int4 in torch.bfloat16 is wrong" in packmul("doctor", status=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench(packmul, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)  # it compiles for many seconds
    printed = packmul(
        "bench --shapes 256x256,128x512 --tokens 1,5 --save run.json --device", device
    )
    assert "Geometric means over 256x256" in printed
    cells = Results.load(Path("run.json"), "packmul bench").cells
    assert sum(cell.name == "packmul" for cell in cells) == 4
    assert sum(cell.name == "dense bf16" for cell in cells) == 4


def test_bench_compares_with_the_best_peer_of_each_shape(packmul):
    pytest.importorskip("matplotlib")
    odd = "<b>$x^2$ & co"
    times = {"packmul": (1, 4), "dense bf16": (8, 8), "a": (2, 100), odd: (100, 8)}
    cells = [
        Cell(name, {"shape": f"{n}x128", "m": 1}, {"chained": own[i], "spaced": 2 * own[i]})
        for name, own in times.items()
        for i, n in enumerate((16, 32))
    ]
    Results("packmul bench", {"device": "A card"}, cells).save(Path("run.json"))
    rows = [line.split() for line in packmul("bench --load run.json --plot run.svg").splitlines()]
    assert ["1", "2.0", "8.0", "14.1", "28.3", "4.00", "2.00"] in rows
    assert odd in texts(Path("run.svg").read_text())


def test_a_table_travels(packmul, simulate, monkeypatch, tmp_path):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path / "cache"))
    assert "Imported 1 entries for H100" in packmul("tune --import", TABLE)
    assert "tuning measured" in packmul("explain --shape 4096x4096 --tokens 16 --arch sm_90")
    simulate("sm_90")
    packmul("tune --device cpu --export copy.json")
    assert json.loads(Path("copy.json").read_text()) == json.loads(TABLE.read_text())


@pytest.mark.parametrize("format", [None, "int3"])
def test_tune_takes_a_dense_or_a_quantized_model(packmul, simulate, monkeypatch, format):
    model = tiny.build()
    pm.save(pm.quantize_model(model, format), "model") if format else model.save_pretrained("model")
    simulate("sm_90")
    monkeypatch.setattr(tuning, "tune", tune := mock.Mock(return_value=[]))
    packmul("tune model --tokens 1 --device cpu")
    assert f"{format or 'int4'}, groups" in repr(tune.call_args.args[0])


@pytest.mark.gpu
def test_tune(packmul, monkeypatch, tmp_path):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path / "cache"))
    printed = packmul("tune --shapes 512x512 --tokens 3 --export table.json")
    (config,) = json.loads(Path("table.json").read_text())["entries"].values()
    assert config in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain --shape 4096", "--shape is '4096'; a shape must be NxK"),
        ("explain --shape 0x8", "--shape is '0x8'"),
        ("explain --shape 8x8 --tokens -1", "--tokens is '-1'"),
        ("explain --shape 8x8 --tokens 1,2", "one count"),
        ("explain --shape 8x8 --format int9", "format is 'int9'"),
        ("explain --shape 8x8 --activations fp4", "--activations is 'fp4'"),
        ("explain --shape 8x8 --arch sm_70", "arch is 'sm_70'"),
        ("explain --shape 8x8 --backward --batch-invariant", "covers only the forward pass"),
        ("explain --shape 8x8 --source --ptx", "choose one"),
        ("layout --group-size 7", "--group-size is '7'"),
        ("layout --format nf4 --zeros", "--zeros is given"),
        ("layout -o tile.png", "must end in .svg or .tex"),
        ("bench --plot speed.txt", "must end in one of"),
        ("bench --save nowhere/run.json", "a folder that exists"),
        (f"bench --load {TABLE}", "is not what `packmul bench --save` writes"),
        ("tune", "nothing to do"),
        ("tune --shapes 8x8 --device cpu", "need a GPU"),
        ("tune --import absent.json", "absent.json"),
    ],
)
def test_bad_options(packmul, line, message):
    assert message in packmul(line, status=1)
