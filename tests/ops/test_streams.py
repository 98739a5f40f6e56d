"""Graphs, streams, threads and devices, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import packmul as pm
from tests.reference import assert_exact, random_codes, small_integers

DTYPE = torch.bfloat16


def problem(m, n, k, device, seed=0):
    codes = random_codes(n, k, DTYPE, exact=True, seed=seed)
    x = small_integers(m, k, dtype=DTYPE, seed=seed + 1).to(device)
    return x, codes.pack(device), codes.dense()


@pytest.mark.parametrize("m", [3, 77, 1234])
def test_a_graph_of_a_call_never_made_before(cuda, m):
    x, w, dense = problem(m, 1000 + m, 1024, cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = pm.linear(x, w)
    for seed in (5, 6):
        x.copy_(small_integers(m, 1024, dtype=DTYPE, seed=seed))
        graph.replay()
        assert_exact(y, x, dense)


def test_cublas_may_first_be_used_inside_a_graph(cuda):
    x, w, dense = problem(200, 520, 512, cuda)
    graph = torch.cuda.CUDAGraph()

    def capture():  # in a new thread, for which cuBLAS has not been set up
        with torch.cuda.graph(graph):
            return pm.linear(x, w, config="cublas tokens=128 channels=256")

    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(capture).result()
    graph.replay()
    assert_exact(y, x, dense)


def test_a_call_does_not_wait_for_the_gpu(cuda):
    x, w, dense = problem(9, 520, 512, cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = pm.linear(x, w)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_exact(y, x, dense)


def test_weights_written_just_before_a_call_are_seen(cuda):
    x, w, _ = problem(1, 4096, 4096, cuda)
    sources = [problem(1, 4096, 4096, cuda, seed)[1] for seed in (2, 4)]
    expected = [pm.linear(x, source) for source in sources]
    results = [pm.linear(x, w.copy_(sources[i % 2])) for i in range(200)]
    assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate(results))


@pytest.mark.parametrize("m", [1, 24, 300])
def test_each_call_waits_for_the_one_that_feeds_it(cuda, m):
    w = pm.quantize(torch.randn(2048, 2048, device=cuda).to(DTYPE) / 2048**0.5, "int4")
    x = torch.randn(m, 2048, device=cuda).to(DTYPE)

    def chain(between):
        # Two buffers in turn: a call overwrites what the one before it reads.
        a, b = x.clone(), torch.empty_like(x)
        for _ in range(20):
            a, b = pm.linear(a, w, out=b), a
            between()
        return a

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


def test_one_weight_on_two_streams(cuda):
    many, w, dense = problem(256, 512, 8192, cuda)
    inputs = many[:1].clone(), many
    expected = [pm.linear(x, w) for x in inputs]
    assert_exact(expected[1], many, dense)
    streams = [torch.cuda.Stream() for _ in inputs]
    results = [[], []]
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, x, ys in zip(streams, inputs, results, strict=True):
            with torch.cuda.stream(stream):
                ys.append(pm.linear(x, w))
    torch.cuda.synchronize()
    for ys, y in zip(results, expected, strict=True):
        assert (torch.stack(ys) == y).all()


def test_a_call_runs_on_the_current_stream(cuda):
    x, w, dense = problem(4, 256, 256, cuda)
    late = torch.zeros_like(x)
    pm.linear(late, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = pm.linear(late.copy_(x), w)
    torch.cuda.synchronize()
    assert_exact(y, x, dense)


def test_threads_share_a_weight(cuda):
    x, w, dense = problem(64, 328, 640, cuda)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: pm.linear(x[: i % 64 + 1], w), range(256)))
    for y in results:
        assert_exact(y, x[: len(y)], dense)


def test_a_new_thread_may_start_with_a_launch(cuda):
    x, w, dense = problem(20, 72, 384, cuda)
    out = torch.empty(20, 72, dtype=DTYPE, device=cuda)
    pm.linear(x, w, out=out).fill_(torch.nan)
    with ThreadPoolExecutor(1) as pool:  # which has no CUDA context yet
        assert_exact(pool.submit(pm.linear, x, w, out=out).result(), x, dense)


def test_a_launch_while_another_device_seems_current(cuda, monkeypatch):
    x, w, dense = problem(21, 88, 384, cuda)
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getDevice", lambda: cuda.index + 1)
        y = pm.linear(x, w)
    assert_exact(y, x, dense)


def test_another_context_may_be_current(cuda):
    from cuda.bindings import driver

    x, w, dense = problem(20, 72, 384, cuda)
    out = torch.empty(20, 72, dtype=DTYPE, device=cuda)
    _, other = driver.cuCtxCreate(None, 0, driver.cuDeviceGet(cuda.index)[1])
    try:
        pm.linear(x, w, out=out)
        assert int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    assert_exact(out, x, dense)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_weight_on_a_device_that_is_not_current():
    x, w, dense = problem(20, 72, 384, "cuda:1")
    with torch.cuda.device(0):
        assert_exact(pm.linear(x, w), x, dense)
        assert torch.cuda.current_device() == 0
