"""The planner's choices, made from the facts of named cards."""

import random
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packmul import planner
from packmul.hardware import NAMED, TCGEN05
from packmul.kernels import Config, Epilogue, Kernel
from packmul.kernels.moe.routing import Grouping, max_m_tiles
from packmul.planner import workload
from packmul.planner.choose import Arithmetic
from tests.kernels.test_compile import HUNGRIEST, USUAL

H100 = NAMED["sm_90"]
sizes = st.integers(1, 300) | st.integers(1, 2**31 - 1)


@given(sizes)
@settings(derandomize=True)
def test_a_bucket_is_near_above_and_its_own_bucket(m):
    top = planner.bucket(m)
    assert m <= top <= max(m + 15, m * 9 // 8)
    assert planner.bucket(top) == top


@given(st.sampled_from(list(NAMED)), st.sampled_from([USUAL, HUNGRIEST]), sizes, sizes, sizes)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_any_problem_has_a_kernel_that_fits(arch, types, m, n, k):
    request = planner.Request(NAMED[arch], types, m, n, k)
    kernel = planner.favourite(request)
    assert kernel.config.split <= request.k_tiles
    assert Config.parse(str(kernel.config)) == kernel.config
    if isinstance(kernel, Kernel):
        assert kernel.memory.nbytes * kernel.config.occupancy <= request.hardware.shared_bytes


@pytest.mark.parametrize("shape", [(4096, 4096), (4096, 14336), (28672, 4096), (1024, 8192)])
@pytest.mark.parametrize("m", [1, 64, 1000])
def test_a_large_weight_occupies_most_of_the_gpu(shape, m):
    kernel = planner.favourite(planner.Request(H100, USUAL, m, *shape))
    assert kernel.launch_shape(m, shape[0]).blocks >= 0.6 * H100.sms


def test_an_odd_count_gets_tiles_that_fit_it():
    config = planner.favourite(planner.Request(H100, USUAL, 333, 5120, 17408)).config
    assert -333 % config.tokens < 16


def test_scratch_is_for_many_tokens_where_mma_is_slow():
    def pipeline(card, m):
        return planner.favourite(planner.Request(card, USUAL, m, 8192, 8192)).config.pipeline

    without_tcgen05 = replace(NAMED["sm_100"], untrusted=frozenset([TCGEN05]))
    assert [pipeline(without_tcgen05, m) for m in (1, 8192)] == ["mma", "cublas"]
    assert [pipeline(card, 8192) for card in (H100, NAMED["sm_100"])] == ["wgmma", "tcgen05"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_batch_invariance_fixes_the_arithmetic_and_still_splits_k(arch):
    other = USUAL._replace(
        x=torch.float16, bias=torch.float32, epilogue=Epilogue(torch.float32, aligned=False)
    )
    (only,) = {
        Arithmetic.of(
            planner.favourite(planner.Request(NAMED[arch], types, m, 512, 8192, True)).config
        )
        for types in (USUAL, other)
        for m in (1, 9, 100, 777, 100_000)
    }
    assert only.parts * only.split > 1


def test_a_config_may_not_break_batch_invariance():
    request = planner.Request(H100, USUAL, 1, 512, 8192, True)
    with pytest.raises(ValueError, match="batch_invariant needs"):
        planner.plan(request, "mma tokens=8 channels=64")
    allowed = planner.favourite(request._replace(m=300))
    assert planner.plan(request, str(allowed.config)) == (allowed, "config")


def test_wide_scales_get_scaled_sums():
    request = planner.Request(H100, USUAL._replace(wide_scales=True), 300, 4096, 4096)
    assert all(kernel.config.scale_sums for kernel in planner.ranking(request))


def test_a_kernel_that_spills_gives_way():
    request = planner.Request(replace(H100, sms=130), USUAL, 8, 4096, 4096)
    first, second, *_ = planner.ranking(request)
    spilling = first.binary()._replace(log="8 bytes spill stores")
    with mock.patch.object(first, "binary", return_value=spilling):
        assert planner.plan(request).kernel is second


@pytest.mark.parametrize("experts", [1, 8, 512])
def test_no_routing_makes_more_m_tiles_than_there_is_room_for(experts):
    generator = random.Random(0)
    for _ in range(300):
        m, tile = generator.randint(1, 3000), generator.choice([8, 16, 24, 96, 160])
        ends = sorted(generator.choices(range(m + 1), k=experts))
        rows = [end - start for start, end in pairwise([0, *ends, m]) if end > start]
        assert workload.cut(rows, tile).m_tiles <= max_m_tiles(m, tile, Grouping(experts))


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_many_experts_keep_one_arithmetic_from_decoding_to_prefill(arch):
    types, found = USUAL._replace(grouped=True, gathers=True), set()
    for m, is_sorted in ((10, False), (160, True), (20480, True), (10**6, True)):
        grouping = Grouping(512, is_sorted, gathers=True)
        config = planner.favourite(
            planner.Request(NAMED[arch], types, m, 1024, 2048, True, grouping)
        ).config
        found.add((config.pipeline, config.parts, config.split))
    assert len(found) == 1
    assert config.tokens >= 64
