"""Loads, gates, groups and reductions in every pipeline and schedule, with ragged edges."""

import functools

import pytest
import torch

import packmul as pm
from packmul import planner
from packmul.hardware import NAMED
from packmul.kernels import Config, describe
from tests.epilogues.checking import (
    Problem,
    assert_same,
    eighths,
    fused_types,
    quantized_groups,
    residual_and_squares,
)

CONFIGS = [
    "mma tokens=8 channels=48 parts=2 occupancy=2",
    "mma tokens=16 channels=64 strips=2 parts=2 split=2",
    "mma tokens=32 channels=64 persistent",
    "wgmma tokens=16 channels=192 split=3 occupancy=2",
    "wgmma tokens=128 channels=128 persistent",
]


def skip_unless_possible(config, hardware):
    if (config.pipeline == "wgmma" and not hardware.has_wgmma) or not hardware.clusters(
        config.split
    ):
        pytest.skip("it needs sm_90")


def everything(acc, residual, gain, scale):
    """Each step is exact, so the order of a sum does not matter."""
    hidden = acc * gain + residual * scale[:, None]
    gated = hidden[..., 0::2].relu() - hidden[..., 1::2]
    return hidden, gated, gated.sum(-1), hidden.sum(0), gated.amin(0), hidden.amax()


@pytest.mark.parametrize("text", CONFIGS)
def test_ragged_edges(kernel_target, text):
    config, device = Config.parse(text), kernel_target.device
    skip_unless_possible(config, kernel_target.hardware)
    m, n = config.tokens + 3, config.channels + 20 + 2 * (config.split > 1)
    operands = [eighths(*shape, device=device) for shape in [(m, n), (n,), (m,)]]
    Problem(device, m, n, k=128 * config.split).check(everything, operands, 0, config=text)


@pytest.mark.parametrize(
    "text", ["wgmma tokens=256 channels=128 persistent", "wgmma tokens=128 channels=256 persistent"]
)
def test_a_residual_that_arrives_in_several_batches(kernel_target, text):
    config, device = Config.parse(text), kernel_target.device
    skip_unless_possible(config, kernel_target.hardware)
    m, n = config.tokens - 3, config.channels - 4
    Problem(device, m, n).check(torch.add, [eighths(m, n, device=device)], 0, config=text)


@pytest.mark.sim
def test_a_block_with_several_tiles(simulate):
    device = simulate("sm_90", sms=2).device
    operands = [eighths(*shape, device=device) for shape in [(40, 136), (136,), (40,)]]
    config = "wgmma tokens=16 channels=64 persistent"
    Problem(device, 40, 136).check(everything, operands, 0, config=config)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (2, "mma tokens=8 channels=48 parts=2"),
        (32, "mma tokens=8 channels=96"),
        (128, "wgmma tokens=8 channels=128 split=2"),
    ],
)
def test_fp8_with_group_scales(kernel_target, size, text):
    skip_unless_possible(Config.parse(text), kernel_target.hardware)
    problem = Problem(kernel_target.device, 11, 256, k=256)
    codes, scales = problem.check(lambda acc: quantized_groups(acc, size), (), 0, config=text)
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (11, 256 // size))


def test_groups_of_gated_channels(kernel_target):
    def function(acc, residual):
        hidden = acc + residual
        codes, scales = quantized_groups(hidden[..., 0::2] * hidden[..., 1::2].relu(), 128)
        return codes, scales, hidden, hidden.sum(-1), scales.amax(0), (scales * 0 + 1).sum()

    device = kernel_target.device
    Problem(device, 5, 512).check(function, [eighths(5, 512, device=device)], 0)


def test_a_tile_must_hold_whole_groups(kernel_target):
    problem = Problem(kernel_target.device, 2, 256)
    with pytest.raises(ValueError, match="whole groups, which span 128 channels"):
        problem.run(lambda acc: quantized_groups(acc, 128), config="mma tokens=8 channels=64")


def test_a_long_epilogue_gets_a_small_tile():
    def function(acc):
        return functools.reduce(torch.add, range(200), acc)

    problem = Problem(torch.device("cpu"), 2, 32)
    types = fused_types(problem.x, problem.w, None, function)
    kernels = planner.ranking(planner.Request(NAMED["sm_90"], types, 4096, 4096, 4096))
    unsplit = [
        kernel.config for kernel in kernels if kernel.config.split * kernel.config.parts == 1
    ]
    assert max(config.tokens for config in unsplit) == 64


def test_a_row_sum_has_the_same_bits_for_any_width_of_tile(kernel_target):
    problem = Problem(kernel_target.device, 3, 400)
    sums = [
        problem.run(lambda acc: acc.exp().sum(-1), config=f"mma tokens=8 channels={channels}")
        for channels in (48, 128)
    ]
    assert torch.equal(*sums)


def test_batch_invariance(target):
    def function(acc, scales):
        return torch.nn.functional.silu(acc) * scales, acc.tanh().sum(-1)

    problem = Problem(target.device, 20, 44)
    x, scales = problem.x * 1.37, eighths(20, 1, device=target.device)
    options = {"epilogue": function, "batch_invariant": True, "out_dtype": torch.float32}
    whole, some = (
        pm.linear(x[rows], problem.w, operands=[scales[rows]], **options)
        for rows in (slice(None), slice(13, 16))
    )
    assert_same([y[13:16] for y in whole], some)


@pytest.mark.parametrize(
    "text", ["wgmma tokens=128 channels=256 persistent", "wgmma tokens=256 channels=128 persistent"]
)
@pytest.mark.parametrize("function", [pm.swiglu, residual_and_squares])
def test_the_largest_tiles_neither_spill_nor_serialise(function, text):
    problem = Problem(torch.device("cpu"), 2, 256)
    operands = [] if function is pm.swiglu else [eighths(2, 256, device="cpu")]
    types = fused_types(problem.x, problem.w, problem.bias, function, operands)
    binary = describe(Config.parse(text), types, NAMED["sm_90"]).binary()
    assert binary.is_clean, binary.log


def test_outputs_past_2_to_the_31(cuda):
    def function(acc, scales):
        return acc * scales, acc.amax(-1)

    problem = Problem(cuda, 3, 32768)
    x = torch.cat([problem.x.new_zeros(65534, 128), problem.x])
    scales = eighths(len(x), 1, device=cuda)
    results = pm.linear(x, problem.w, problem.bias, epilogue=function, operands=[scales])
    assert_same([y[-3:] for y in results], problem.expected(function, [scales[-3:]]))


@pytest.mark.parametrize("m", [1, 33, 300, 2100])
def test_a_layer_of_real_size_repeats_its_bits(cuda, m):
    def function(acc, residual):
        hidden = acc + residual
        return hidden, pm.swiglu(hidden), hidden.square().sum(-1), hidden.square().sum(0)

    problem, operands = Problem(cuda, m, 4104, k=2048), [eighths(m, 4104, device=cuda)]
    first = problem.check(function, operands, 1e-4)
    for _ in range(20):
        again = problem.run(function, operands, out_dtype=torch.float32)
        assert all(map(torch.equal, first, again))
