"""The timer, the check of results and the file that `packmul bench` shares with the benchmarks."""

import json
import math
import re
import sys
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import packmul as pm
from packmul import cli
from packmul.bench.measure import check, checked_rows, race
from packmul.bench.peers import installed
from packmul.bench.results import Cell, Results
from packmul.tuning.timer import Timer
from tests.pages import ROOT, read
from tests.reference import normal

PUBLISHED = ROOT / "benchmarks/results/h100.json"
FORMAT_1 = {"format": 1, "device": "A card", "weights": "nf4", "cells": [["a", 16, 32, 4, 1.5, 2]]}


def test_a_file_of_the_first_release_opens_and_is_saved_in_todays_format(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(FORMAT_1))
    cell = Cell("a", {"format": "nf4", "shape": "16x32", "m": 4}, {"chained": 1.5, "spaced": 2})
    expected = Results("packmul bench", {"device": "A card"}, [cell])
    assert Results.load(path, "packmul bench") == expected
    expected.save(path)
    assert Results.load(path, "packmul bench") == expected


def test_the_page_shows_the_published_run():
    printed = CliRunner().invoke(cli.app, ["bench", "--load", str(PUBLISHED)]).output
    rows = [line.split() for line in printed.splitlines() if re.match(r" *\d", line)]
    first_section = read("docs/performance.md").split("\n## ")[1]
    page = re.findall(r"^\| \d+ \|.*", first_section, re.MULTILINE)
    assert len(rows) == 20
    for row, line in zip(rows, page, strict=True):
        for ours, shown in zip(row, line.replace("|", " ").split(), strict=True):
            # The file's times are rounded, which can move the last digit of a mean.
            assert (
                ours == shown or abs(int(ours.replace(".", "")) - int(shown.replace(".", ""))) == 1
            )


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 3},
        {"cells": []},
        {"cells": [["a", 16, 32, 4, 0, 2]]},
        {"cells": [["a", 16, 32, 4, 1, math.nan]]},
        {"cells": [["a", 16, 32, "many", 1, 2]]},
        {"cells": [["a", 16, 32, 4, 1]]},
        {"format": 2, "benchmark": "packmul bench", "setup": {}, "cells": [["a", {}, {}]]},
        {"format": 2, "benchmark": "other", "setup": {"device": "CPU"}, "cells": [["a", {}, {}]]},
    ],
)
def test_other_files_are_refused(tmp_path, changes):
    (path := tmp_path / "run.json").write_text(json.dumps(FORMAT_1 | changes))
    with pytest.raises(ValueError, match="is not what `packmul bench --save` writes"):
        Results.load(path, "packmul bench")


def test_a_mean_takes_the_fastest_setting_and_never_leaves_a_case_out():
    times = [("a/x", 1, 2), ("a/y", 1, 5), ("a/x", 2, 9), ("a/y", 2, 8), ("b", 1, 1)]
    results = Results("", {}, [Cell(name, {"m": m}, {"chained": t}) for name, m, t in times])
    assert results.names == ["a", "b"]
    assert results.mean("chained", "a") == pytest.approx(4)
    assert results.mean("chained", "a", "b") == pytest.approx(8**0.5)
    assert math.isnan(results.mean("chained", "b"))
    assert results.where(m=1).mean("chained", "b") == pytest.approx(1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda y: y[0, 0].add_(0.2),
        lambda y: y.mul_(1.02),  # which every single element allows
        lambda y: y[1, 0].fill_(math.nan),  # in a row that is not compared
    ],
)
def test_the_check_finds_a_wrong_result(damage):
    y = normal(300, 64, dtype=torch.float32)
    expected = y[checked_rows(300)].clone()
    check(expected, y.bfloat16())
    damage(y)
    with pytest.raises(RuntimeError, match="its result is wrong"):
        check(expected, y)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_peer_that_fails_is_left_out_and_our_own_failure_ends_the_run(device):
    x = torch.ones(4, 4, device=device)
    right, wrong = (([call], partial(check, x)) for call in (x.clone, x.neg))
    entries = {"wrong": wrong, "refusing": ([x.item], right[1]), "packmul": right}
    with pytest.warns(UserWarning, match="failed for {'m': 4}") as caught:
        (cell,) = race({"m": 4}, entries, x.device)
    assert [str(each.message).split()[0] for each in caught] == ["wrong", "refusing"]
    assert cell[:2] == ("packmul", {"m": 4})
    with pytest.raises(RuntimeError, match=r"packmul failed .* its result is wrong"):
        race({"m": 4}, {"packmul": wrong}, x.device)


@pytest.mark.parametrize("shape", [(20, 256), (64, 128), (64, 200), (64, 256), (128, 256)])
def test_peers_are_offered_only_the_shapes_that_they_take(cuda, monkeypatch, shape):
    monkeypatch.setitem(sys.modules, "humming", None)  # it compiles for many seconds
    w = pm.quantize(normal(*shape, dtype=torch.bfloat16).to(cuda), "int4")
    x = normal(3, shape[1], dtype=torch.bfloat16).to(cuda)
    for make in installed(w).values():
        multiply, tensors, _ = make(w)
        torch.testing.assert_close(multiply(x, *tensors), pm.linear(x, w), rtol=0.02, atol=0.5)


def test_the_timer_checks_what_its_graphs_write(cuda):
    x, timer, seen = torch.ones(4, device=cuda), Timer(cuda), []
    timer.time([x.clone, x.neg], lambda y: seen.append(y.tolist()))
    assert seen == [[-1] * 4] * 2

    def lazy():  # It writes nothing, so the memory of the last graph would show through.
        x.neg()
        return stale

    stale = x.neg()
    timer.time([lazy], lambda y: seen.append(y.isnan().all().item()))
    assert seen[2:] == [True, True]


def test_the_timer_outlives_a_call_that_cannot_be_captured(cuda):
    x, timer, seen = torch.ones(4, device=cuda), Timer(cuda), []

    def refuse():
        if torch.cuda.is_current_stream_capturing():
            x.neg()
            raise ValueError("not in a graph")

    with pytest.raises(ValueError, match="not in a graph"):
        timer.time([refuse])
    timer.time([x.neg], lambda y: seen.append(y.tolist()))
    assert seen == [[-1] * 4] * 2
