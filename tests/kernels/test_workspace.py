"""Split-K through a workspace: in any order of arrival, and whatever the workspace held before."""

import pytest
import torch

import packmul as pm
from packmul import planner
from packmul.hardware import NAMED
from packmul.kernels import Config, Infeasible, describe
from packmul.kernels.all_reduce import SendingEpilogue
from packmul.kernels.moe.routing import Grouping
from packmul.ops import prepared
from tests.epilogues.checking import Problem, eighths, residual_and_squares
from tests.experts import Experts, grouped_product
from tests.kernels.test_compile import USUAL
from tests.reference import assert_close, normal, random_codes, small_integers
from tests.replays import errors_on_two_streams

BF16, CONFIG = torch.bfloat16, "mma tokens=8 channels=64 split=3 workspace"


def test_the_bits_do_not_depend_on_who_comes_last(simulate):
    gpu = simulate("sm_80").gpu
    codes, x = random_codes(64, 384, BF16), normal(3, 384, dtype=BF16)
    x *= 2.0 ** (torch.arange(384) // 128 * -9)  # so that the order of the slots shows
    w, results = codes.pack("cpu"), []
    for gpu.seed in range(4):
        results.append(pm.linear(x, w, out_dtype=torch.float32, config=CONFIG))
    assert all(y.equal(results[0]) for y in results)
    assert_close(results[0], x, codes.dense())


@pytest.mark.parametrize("word", [0, 1, 2, -1])
def test_a_workspace_needs_no_clearing(kernel_target, monkeypatch, word):
    """The second call finds what the first has left."""
    allocator = prepared.workspace_allocator

    def one_workspace(recipe, device):
        workspace = allocator(recipe, device)()
        workspace.view(torch.int64).fill_(word)
        return lambda: workspace

    monkeypatch.setattr(prepared, "workspace_allocator", one_workspace)
    monkeypatch.setattr(prepared, "_cache", {})
    problem = Problem(kernel_target.device, 3, 64, 384)
    for factor in (1, 2):
        y = pm.linear(factor * problem.x, problem.w, factor * problem.bias, config=CONFIG)
        assert y.cpu().equal((factor * problem.acc).to(BF16))


def test_the_last_cta_runs_the_epilogue_with_its_reductions(kernel_target):
    def function(acc, residual):
        return *residual_and_squares(acc, residual), acc.amax(0)

    problem = Problem(kernel_target.device, 11, 72, 384)
    problem.check(function, (eighths(11, 72, device=kernel_target.device),), config=CONFIG)


def test_experts(kernel_target):
    experts, x, device = (
        Experts(3, 40, 384),
        small_integers(13, 384, dtype=BF16),
        kernel_target.device,
    )
    offsets = torch.tensor([2, 2, 11])
    y = pm.grouped_linear(
        x.to(device),
        experts.pack(device),
        offsets.to(device),
        experts.bias.to(device),
        config=CONFIG,
    )
    assert y.cpu().equal(grouped_product(x, experts, offsets.tolist()).to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_target", ["gpu", "gpu-sm80"], indirect=True)
def test_graphs_on_two_streams(kernel_target):
    """No call or replay repeats the one before it, so sums that are read too early show."""
    config, device = "mma tokens=16 channels=64 split=6 occupancy=2 workspace", kernel_target.device
    codes = random_codes(4096, 4096, BF16, exact=True)
    w, dense = codes.pack(device), codes.dense().to(device)

    def count_errors(x, wanted, errors):
        results = [pm.linear(each, w, out_dtype=torch.float32, config=config) for each in x.neg_()]
        errors += (torch.stack(results) != wanted.neg_()).sum()

    inputs = small_integers(2, 50, 16, 4096, dtype=BF16).to(device)
    problems = [(x, (x.double() @ dense.T).float()) for x in inputs]
    assert errors_on_two_streams(count_errors, problems) == [0, 0]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
def test_the_planner_fills_an_older_gpu_with_it(arch):
    kernel = planner.favourite(planner.Request(NAMED[arch], USUAL, 16, 1024, 8192))
    assert kernel.config.workspace
    assert kernel.binary().is_clean, kernel.binary().log


def test_adding_the_slots_of_a_large_tile_does_not_spill():
    config = Config.parse("mma tokens=64 channels=128 strips=2 split=8 occupancy=2 workspace")
    binary = describe(config, USUAL, NAMED["sm_80"]).binary()
    assert binary.is_clean, binary.log


def test_a_large_tile_adds_its_slots_in_batches(kernel_target):
    problem = Problem(kernel_target.device, 29, 120, 384)
    y = problem.run(None, config="mma tokens=32 channels=128 strips=2 split=3 workspace")
    assert y.cpu().equal(problem.acc.to(BF16))


@pytest.mark.parametrize("grouping", [None, Grouping(64)])
@pytest.mark.parametrize("m", [1, 100, 10**5])
def test_no_candidate_has_a_large_one(m, grouping):
    types = USUAL._replace(grouped=grouping is not None)
    request = planner.Request(NAMED["sm_80"], types, m, 4096, 14336, grouping=grouping)
    for kernel in planner.ranking(request):
        if kernel.config.workspace:
            assert kernel.workspace_bytes(-(-m // kernel.config.tokens), 4096) < 32 << 20
    assert not planner.favourite(request._replace(batch_invariant=True)).config.workspace


@pytest.mark.parametrize(
    ("text", "types", "reason"),
    [
        ("mma tokens=8 channels=64 workspace", USUAL, "a split of 2 to 16"),
        ("mma tokens=8 channels=64 split=17 workspace", USUAL, "a split of 2 to 16"),
        ("cublas tokens=8 channels=64 workspace", USUAL, "only mma and plain wgmma"),
        ("mma tokens=8 channels=64 split=2", USUAL, "no clusters of 2 CTAs; add workspace"),
        (CONFIG, USUAL._replace(epilogue=SendingEpilogue(torch.float32, ranks=2)), "all-reduce"),
    ],
)
def test_what_cannot_run_is_refused(text, types, reason):
    with pytest.raises(Infeasible, match=reason):
        describe(Config.parse(text), types, NAMED["sm_80"])
