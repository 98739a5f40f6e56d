"""The self-check of Blackwell's kernels: with planted faults and stand-ins for its process."""

import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer

import packmul as pm
from packmul import planner, runtime
from packmul.cli.doctor import doctor
from packmul.hardware import NAMED, SCALED_MMA, SCALED_TCGEN05, TCGEN05, TMA_MMA
from packmul.kernels import describe
from packmul.kernels.gemm import base as kernel
from packmul.kernels.sources import headers
from packmul.ops.explain import request_of
from packmul.planner.choose import Arithmetic
from packmul.selfcheck import cases, compare, verdicts
from tests.kernels.short_sums import shorten_sums
from tests.simulated import card

CPU, BF16 = torch.device("cpu"), torch.bfloat16
PASSES = "print('noise'); print('running: a'); print('passed: a: fine'); print('done')"
FAILS = "print('running: a'); print('failed: a: it differs')"


@pytest.fixture
def opening(simulate, monkeypatch, tmp_path):
    """Opens a card as the driver does, with a script in place of the self-check."""
    monkeypatch.setattr(verdicts.cache, "kernel_dir", lambda: tmp_path / "cache")
    log = tmp_path / "checked"
    log.touch()

    def open_card(script, arch="sm_100"):
        note = f"import sys; print(sys.argv[2], file=open({str(log)!r}, 'a'), flush=True)\n"
        monkeypatch.setattr(verdicts, "COMMAND", ("-c", note + script))
        hardware = NAMED.get(arch) or replace(NAMED["sm_120"], capability=divmod(int(arch[3:]), 10))
        return simulate(replace(hardware, untrusted=frozenset(hardware.unproven))).gpu

    open_card.checked = lambda: log.read_text().splitlines()
    return open_card


def weight(format="int4", activations=None):
    return pm.quantize(torch.ones(128, 128, dtype=BF16), format, activations=activations)


def test_the_first_weight_starts_the_self_check_and_the_verdict_is_remembered(opening):
    for _ in range(2):
        gpu = opening(PASSES)
        assert not gpu.hardware.offers(TCGEN05)
        weight(), weight("int8")
        assert gpu.hardware.untrusted == {SCALED_TCGEN05}
        assert opening.checked() == [TCGEN05]
    assert not weight("nvfp4", "nvfp4")._layout.widens_x
    assert opening.checked() == [TCGEN05, SCALED_TCGEN05]


def test_calls_from_before_the_self_check_are_planned_again(opening, simulate):
    """An exported program brings a packed buffer, and so may run before any weight is made."""
    simulate("sm_120")
    w, x = weight(), torch.ones(8, 128, dtype=BF16)
    gpu = opening(PASSES, "sm_120")
    gpu.launcher = lambda binary, shape: lambda parameter: gpu.launches.append(binary.ptx)
    pm.linear(x, w), weight(), pm.linear(x, w)
    before, after = gpu.launches
    assert before != after == pm.explain(x, w).ptx


@pytest.mark.parametrize("change", ["driver", "card"])
def test_a_verdict_is_for_one_card_and_driver(opening, change):
    opening(PASSES), weight()
    gpu = opening(PASSES, "sm_103" if change == "card" else "sm_100")
    if change == "driver":
        gpu.driver = "another"
    weight()
    assert opening.checked() == [TCGEN05] * 2


def test_a_verdict_is_void_once_any_source_changes(opening, monkeypatch, tmp_path):
    """Each kind of file is tried in each folder, so no move can take a source out of the key."""
    root, litter = tmp_path / "packmul", shutil.ignore_patterns("__pycache__", "py.typed")
    shutil.copytree(Path(pm.__file__).parent, root, ignore=litter)
    monkeypatch.setattr(verdicts, "_PACKAGE", root)
    gpu = opening(PASSES)
    weight()
    samples = {(path.parent, path.suffix): path for path in root.rglob("*") if path.is_file()}
    assert {suffix for _, suffix in samples} >= {".py", ".cuh"}
    for path in samples.values():
        text = path.read_bytes()
        path.write_bytes(text + b" ")
        assert verdicts.remembered(gpu, TCGEN05) is None, path
        path.write_bytes(text)
    assert verdicts.remembered(gpu, TCGEN05).outcome == "passed"


@pytest.mark.parametrize(
    ("script", "complaint", "is_remembered"),
    [
        (FAILS, "failed their self-check on B200 .a: it differs", True),
        ("print('running: a'); sys.exit(1)", "failed .*a: it never finished", True),
        ("print('running: a'); print('undecided: a: no memory')", "not finish.*no memory", False),
        ("raise RuntimeError('the device is busy')", "not finish.*the device is busy", False),
        ("print('done')", "not finish.*status 0", False),
    ],
)
def test_without_a_pass_it_warns_and_uses_mma(opening, script, complaint, is_remembered):
    for _ in range(2):
        gpu = opening(script)
        with pytest.warns(UserWarning, match=complaint) as warned:
            weight(), weight()
        assert len(warned) == 1
        assert not gpu.hardware.offers(TCGEN05)
    assert len(opening.checked()) == 2 - is_remembered


def test_a_self_check_that_hangs_is_ended(opening, monkeypatch):
    monkeypatch.setattr(verdicts, "TIME_LIMIT_SECONDS", 0.5)
    opening("import time; time.sleep(60)")
    start = time.monotonic()
    with pytest.warns(UserWarning, match="more than 0.5 s"):
        weight()
    assert time.monotonic() - start < 30


def test_after_a_failure_calls_are_right_and_explain_says_why(opening):
    opening(FAILS)
    with pytest.warns(UserWarning, match="doctor --full"):
        w, x = weight(), torch.ones(8, 128, dtype=BF16)
    torch.testing.assert_close(pm.linear(x, w), x @ w.dequantize(BF16).T)
    assert "tcgen05 is off" in pm.explain(x, w).summary
    with pytest.raises(ValueError, match="has not passed its self-check"):
        pm.linear(x, w, config="tcgen05 tokens=16 channels=128 strips=2")
    assert len(opening.checked()) == 1


def test_block_scales_do_not_use_a_pipeline_that_has_failed(opening):
    opening(f"exec({FAILS!r} if sys.argv[2] == {TCGEN05!r} else {PASSES!r})")
    with pytest.warns(UserWarning, match="failed their self-check"):
        w = weight("nvfp4", "nvfp4")
    assert w._layout.widens_x
    assert not pm.explain(torch.ones(4096, 128, dtype=BF16), w).config.startswith("tcgen05")


@pytest.mark.parametrize(
    ("name", "is_shared", "reason"), [("B200", 0, None), ("B200", 1, "MPS"), ("H100", 0, "a H100")]
)
def test_another_card_or_a_shared_one_is_not_tried(monkeypatch, name, is_shared, reason):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: name)
    monkeypatch.setattr("cuda.bindings.driver.cuDeviceGet", lambda index: (0, index))
    monkeypatch.setattr("cuda.bindings.driver.cuDeviceGetAttribute", lambda *_: (0, is_shared))
    obstacle = compare._obstacle(0, "B200")
    assert obstacle is None if reason is None else reason in obstacle


@pytest.mark.parametrize("arch", ["sm_107", "sm_110", "sm_120", "sm_121", "sm_130"])
def test_an_ordinary_weight_starts_a_self_check_on_every_newer_card(opening, arch):
    gpu = opening(PASSES, arch)
    assert not gpu.hardware.has_tma
    weight()
    assert opening.checked() == [TMA_MMA]
    assert gpu.hardware.has_tma


def test_sm120_has_a_second_self_check_for_block_scales(opening):
    gpu = opening(f"exec({FAILS!r} if sys.argv[2] == {SCALED_MMA!r} else {PASSES!r})", "sm_120")
    with pytest.warns(UserWarning, match=SCALED_MMA):
        assert weight("mxfp4", "mxfp4")._layout.widens_x
    assert opening.checked() == [TMA_MMA, SCALED_MMA]
    assert gpu.hardware.has_tma


@pytest.mark.parametrize("types", [("int4", None), ("mxfp4", "mxfp4")])
def test_after_a_failure_sm120_runs_the_kernels_of_sm80(opening, types):
    gpu = opening(FAILS, "sm_120")
    with pytest.warns(UserWarning, match=TMA_MMA):
        w, x = weight(*types), torch.ones(8, 128, dtype=BF16)
    assert opening.checked() == [TMA_MMA]
    torch.testing.assert_close(pm.linear(x, w), x @ w.dequantize(BF16).T)
    assert gpu.launches
    for binary, shape in gpu.launches:
        assert "cp.async.bulk" not in binary.ptx
        assert (shape.cluster, shape.dependent) == (1, False)


def test_the_real_self_check_starts_and_without_a_gpu_decides_nothing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    verdict = verdicts._run_process(0, TCGEN05, "B200")
    assert verdict.outcome == "undecided"
    assert "cuda" in verdict.findings[-1].lower() or "NVIDIA" in verdict.findings[-1]


def test_the_full_doctor_repeats_the_self_checks_and_lists_their_cases(
    opening, monkeypatch, capsys
):
    module = sys.modules[doctor.__module__]
    monkeypatch.setattr(module, "_gpus", lambda: [CPU])
    for check in ("_driver", "_nvrtc", "_matmuls"):
        monkeypatch.setattr(module, check, lambda *_: "")
    opening(FAILS, "sm_120")
    with pytest.raises(typer.Exit):
        doctor()
    assert f"FAILED: {SCALED_MMA} is not used: a: it differs" in capsys.readouterr().out
    opening(PASSES, "sm_120")
    doctor(full=True)
    report = capsys.readouterr().out
    assert all(part in report for part in ("170 SMs", "a: fine", "is right in 1 cases"))
    doctor()
    assert opening.checked() == [TMA_MMA, SCALED_MMA] * 2


@pytest.fixture
def planting(simulate, monkeypatch):
    """Runs one of a feature's cases, made small, with one edit to one header."""
    monkeypatch.setattr(cases, "_N", 24)
    monkeypatch.setattr(cases, "_K", 224)
    monkeypatch.setattr(cases, "_LONG_K", 256)
    monkeypatch.setattr(compare, "_REPEATS", 1)

    def run(feature, header=None, old="", new="", case=None):
        texts = dict(headers())
        assert header is None or old in texts[header]
        if header:
            texts[header] = texts[header].replace(old, new)
        program = kernel.Kernel.program

        def edited(self):
            whole = program(self)
            is_reference = self.hardware.untrusted
            return whole if is_reference else replace(whole, headers=tuple(texts.items()))

        monkeypatch.setattr(kernel.Kernel, "program", edited)
        simulate("sm_120" if feature in (TMA_MMA, SCALED_MMA) else "sm_100", sms=2)
        return list(compare.run([case or cases.CASES[feature][0]], CPU))

    describe.cache_clear()  # a kernel keeps its binary
    yield run
    describe.cache_clear()


def test_sound_kernels_pass_with_bounded_waits(planting):
    assert [line.split(":")[0] for line in planting(TCGEN05)] == ["running", "passed", "done"]
    assert "trap;" in runtime.gpu_for(CPU).launches[-1].binary.ptx


@pytest.mark.parametrize(
    ("feature", "header", "old", "new", "finding"),
    [
        (
            TCGEN05,
            "gemm/sm100.cuh",
            "a[step], a[step + 1]",
            "a[step + 1], a[step]",
            "differs",
        ),
        (TCGEN05, "gemm/sm100.cuh", "tcgen05_commit<kCtaGroup>(sums.full());", "", "waits for"),
        (SCALED_TCGEN05, "gemm/sm100.cuh", "lane & 8 ?", "lane & 4 ?", "differs"),
        (SCALED_MMA, "gemm/sm120.cuh", "u16(byte), u16(lane)", "0, u16(lane)", "differs"),
        (
            TMA_MMA,
            "gemm/loaders.cuh",
            "source, bytes, policy",
            "problem.weights, bytes, policy",
            "differs",
        ),
    ],
    ids=[
        "steps swapped",
        "no commit",
        "scales of another row",
        "scales of another step",
        "copy of another weight tile",
    ],
)
def test_a_planted_fault_fails_the_self_check(planting, feature, header, old, new, finding):
    last = planting(feature, header, old, new)[-1]
    assert last.startswith("failed")
    assert finding in last


def case_of(feature, kind):
    return next(case for case in cases.CASES[feature] if case.kind == kind)


@pytest.mark.parametrize("feature", [SCALED_TCGEN05, SCALED_MMA])
def test_sums_as_short_as_those_of_sm90_fail_the_self_check(planting, monkeypatch, feature):
    case = case_of(feature, "long sums")
    case = case._replace(configs=case.configs[-1:])
    assert planting(feature, case=case)[-1] == "done"
    shorten_sums(monkeypatch)
    last = planting(feature, case=case)[-1]
    assert last.startswith("failed")
    assert "differs from the exact sums" in last


def test_a_fault_in_a_traced_epilogue_fails_the_self_check(planting):
    case = case_of(TCGEN05, "epilogue")
    case = case._replace(configs=case.configs[-1:])
    last = planting(
        TCGEN05, "epilogue/traced.cuh", "values[1] = four.y", "values[1] = four.z", case
    )[-1]
    assert last.startswith("failed")
    assert "differs from mma" in last


def test_weights_in_shared_memory_need_their_proxy_fence(planting):
    text = "tcgen05 channels=128 strips=2 tokens=16 persistent via_shared"
    case = cases.Case((text,), "int4")
    last = planting(TCGEN05, "gemm/sm100.cuh", "{ fence_proxy_async(); }", "{}", case)[-1]
    assert "has had no fence.proxy.async" in last


def test_bits_that_depend_on_the_tile_fail_the_self_check(planting):
    case = cases.CASES[TCGEN05][0]
    case = case._replace(configs=(*case.configs, case.configs[0].replace("32", "16")))
    nudged = "kRebias * (kTileTokens == 16 ? 1 + 0x1p-22f : 1);"
    lines = planting(TCGEN05, "gemm/reduce.cuh", "kRebias * token_scale;", nudged, case)
    assert [line.split(":")[0] for line in lines] == ["running", "passed", "running", "failed"]
    assert "its bits are not those of" in lines[-1]


def test_bits_that_change_on_the_second_stream_fail_the_self_check(planting, monkeypatch):
    launch, streams = cases.Problem.launch, []

    def nudged(problem, config, y):
        (y,) = launch(problem, config, y)
        streams.append(torch.cpu.current_stream())
        return (y * (1 + 2**-22) if len(set(streams)) == 3 else y,)

    monkeypatch.setattr(cases.Problem, "launch", nudged)
    assert "from one launch or stream to another" in planting(TCGEN05)[-1]


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_103", "sm_120", "sm_121"])
def test_every_case_of_the_self_check_names_feasible_kernels_of_one_arithmetic(arch):
    for feature in NAMED[arch].unproven or [cases.WGMMA]:
        for case in cases.CASES[feature]:
            is_grouped = case.kind in ("grouped", "gathered")
            dense = torch.ones(*[2] * is_grouped, 16, 256, dtype=case.dtype)
            w, x = case.quantize(dense), dense.view(-1, 256)
            request = request_of(NAMED[arch], x, w, None, out_dtype=torch.float32)
            plans = [planner.plan(request, text) for text in (compare._REFERENCE, *case.configs)]
            assert len({Arithmetic.of(plan.kernel.config) for plan in plans[1:]}) == 1


@pytest.mark.sim
@pytest.mark.parametrize("feature", cases.CASES, ids=lambda feature: f"sim-sm100 {feature}")
def test_every_case_of_the_self_check_passes(simulate, monkeypatch, feature):
    monkeypatch.setattr(cases, "_K", 224)
    monkeypatch.setattr(cases, "_LONG_K", 512)
    monkeypatch.setattr(compare, "_REPEATS", 0)
    arch = next((arch for arch in NAMED if feature in NAMED[arch].unproven), "sm_90")
    simulate(card(arch, sms=2))
    lines = list(compare.run(cases.CASES[feature], CPU))
    assert lines[-1] == "done", lines


@pytest.mark.gpu
def test_this_gpu_passes_its_self_checks_in_another_process(cuda, monkeypatch, tmp_path):
    gpu = runtime.gpu_for(cuda)
    features = [cases.WGMMA, TMA_MMA] if gpu.hardware.has_wgmma else gpu.hardware.unproven
    if not features:
        pytest.skip("mma is this GPU's only pipeline")
    monkeypatch.setattr(verdicts.cache, "kernel_dir", lambda: tmp_path)
    for feature in features:
        verdict = verdicts.check(gpu, feature)
        assert verdict.outcome == "passed", verdict
        assert len(verdict.findings) == sum(len(case.configs) for case in cases.CASES[feature])
        assert verdicts.remembered(gpu, feature) == verdict
