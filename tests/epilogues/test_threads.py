"""Tracing and the rest of the process leave each other alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

from packmul.epilogues.graph import constant_value
from packmul.epilogues.lowering import lower
from packmul.epilogues.matching import find_graph
from packmul.epilogues.tracing import Progress

N = 32


def traced(function):
    return lower(function, N, (), (), Progress())


def constants(graph):
    return [constant_value(node) for node in graph.nodes if node.op == "constant"]


def in_the_middle_of_a_trace(job):
    """Returns what the job gives in another thread."""
    results = []

    def function(acc):
        doubled = acc * 2
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(job).result())
        return doubled + 1

    assert traced(function) == traced(lambda acc: acc * 2 + 1)
    return results[0]


def test_another_thread_runs_and_compiles_functions():
    graphs, x = [], torch.ones(3)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    known, new = (torch.compile(f, backend=backend) for f in (lambda x: x + 1, lambda x: x * 3))
    known(x)
    assert in_the_middle_of_a_trace(lambda: known(x) + new(x)).tolist() == [5.0] * 3
    assert len(graphs) == 2


def test_another_thread_runs_modules_and_sees_no_mode():
    layer, x = torch.nn.Linear(3, 3), torch.ones(3)
    assert in_the_middle_of_a_trace(lambda: layer(x)).equal(layer(x))
    assert not in_the_middle_of_a_trace(is_in_torch_dispatch_mode)


def counting_flops(job):
    with FlopCounterMode(display=False):
        job(None)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace:DeprecationWarning")
@pytest.mark.parametrize(
    "outer",
    [
        lambda job: make_fx(job, tracing_mode="symbolic")(torch.ones(3)),
        pytest.param(
            lambda job: torch.jit.trace(job, torch.ones(3), check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has none"),
        ),
        lambda job: torch.vmap(job)(torch.ones(3)),
        lambda job: torch.func.grad(job)(torch.ones(())),
        lambda job: torch.func.functionalize(job)(torch.ones(3)),
        lambda job: torch.autocast("cpu")(job)(None),
        lambda job: torch.inference_mode()(job)(None),
        counting_flops,
    ],
    ids=["make_fx", "jit", "vmap", "grad", "functionalize", "autocast", "inference", "mode"],
)
def test_the_callers_state_does_not_reach_the_trace(outer):
    def function(acc):
        return (acc.reshape(acc.shape[0], 2, -1).square() * torch.tensor(2.0)).flatten(1).relu_()

    graphs = []
    outer(lambda x: graphs.append(traced(function)) or (x if x is None else x * 2))
    assert graphs == [traced(function)]


def test_each_thread_gives_its_own_value():
    class State(threading.local):
        gain = 1.0

    def run(gain):
        state.gain = gain
        return constants(find_graph(lambda acc: acc * state.gain, N, (), ()))

    state = State()
    with ThreadPoolExecutor(1) as pool:
        assert [run(2.0), pool.submit(run, 3.0).result()] == [[2.0], [3.0]]


def test_a_value_that_changes_during_the_trace_is_not_kept_for_the_old_one(monkeypatch):
    def late(*arguments):
        gains[0] = 7.0
        return lower(*arguments)

    def function(acc):
        return acc * gains[0]

    gains = [5.0]
    with monkeypatch.context() as patch:
        patch.setattr("packmul.epilogues.lowering.lower", late)
        find_graph(function, N, (), ())
    gains[0] = 5.0
    assert constants(find_graph(function, N, (), ())) == [5.0]
