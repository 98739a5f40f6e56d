"""Epilogues under torch.compile, torch.export, autograd and CUDA graphs."""

import functools
import sys
import types

import pytest
import torch
from torch.nn.functional import leaky_relu

import packmul as pm
from packmul.epilogues.matching import find_graph
from packmul.epilogues.views import TOKENS
from packmul.models.gating import tanh_geglu
from packmul.ops import operators
from tests.epilogues.checking import (
    Problem,
    assert_same,
    eighths,
    one_architecture,
    residual_and_squares,
)

N = 32
SLOPE = 0.5


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A torch.compile backend that goes through AOT autograd, as Inductor does."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@one_architecture
def test_one_graph_serves_every_token_count(target):
    whole, backend = Problem(target.device, 20, N), Counting()
    residual = eighths(20, N, device=target.device)
    expected = whole.expected(residual_and_squares, [residual])

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def forward(x, residual):
        options = {"operands": (residual,), "out_dtype": torch.float32}
        return pm.linear(x, whole.w, whole.bias, epilogue=residual_and_squares, **options)

    for m in (1, 7, 20):
        results = forward(whole.x[:m].clone(), residual[:m].clone())
        assert_same(results, [y[:m] for y in expected])
    assert len(backend.graphs) == 2  # torch always sets a size of 1 apart
    assert ("fused_linear" in backend.graphs[-1].code) == (target.gpu is not None)


@one_architecture
def test_a_batch_with_a_gate_and_a_local_function(target):
    problem = Problem(target.device, 6, N)
    residual = eighths(6, N, device=target.device)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def forward(x, residual):
        gain = 0.5
        gated = pm.linear(x, problem.w, problem.bias, epilogue=pm.swiglu)
        return gated, pm.linear(
            x, problem.w, problem.bias, epilogue=lambda acc, r: acc * gain + r, operands=[residual]
        )

    gated, added = forward(problem.x.view(2, 3, -1), residual.view(2, 3, N))
    assert_same(gated, pm.swiglu(problem.acc).view(2, 3, N // 2), 1e-5)
    assert_same(added, (problem.acc * 0.5 + residual.cpu()).view(2, 3, N))


@one_architecture
def test_a_number_is_a_run_time_value(target):
    problem, backend = Problem(target.device, 2, N), Counting()

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def forward(gain):
        return problem.run(torch.mul, (gain,))

    counts = []
    for gain in (0.5, 0.25, 3.0):
        assert_same(forward(gain), problem.acc * gain)
        counts.append(len(backend.graphs))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("gate", [pm.swiglu, pm.clamped_swiglu, tanh_geglu])
def test_our_own_gates_compile_without_dynamos_internals(simulate, monkeypatch, gate):
    monkeypatch.setitem(sys.modules, "packmul.epilogues.dynamo", None)  # importing it then fails
    problem = Problem(simulate("sm_90").device, 6, N)
    experts = torch.stack([problem.w]), torch.stack([problem.w[:, : N // 2]])
    ids, weights = torch.zeros(2, 3, 1, dtype=torch.int64), torch.ones(2, 3, 1)

    def forward(x):
        return pm.linear(x, problem.w, epilogue=gate), pm.moe(x, *experts, ids, weights, gate)

    x = problem.x.view(2, 3, -1)
    assert_same(
        torch.compile(forward, fullgraph=True, dynamic=True, backend="eager")(x), forward(x)
    )


def by_global(acc):
    return leaky_relu(acc, SLOPE)


@pytest.mark.parametrize(
    ("kind", "dynamic"),
    [("global", None), ("closure", True), ("attribute", None), ("partial", True)],
)
def test_a_changed_constant_is_seen(simulate, monkeypatch, kind, dynamic):
    problem = Problem(simulate("sm_80").device, 2, N)
    slope, settings = 0.5, types.SimpleNamespace(slope=0.5)
    partial = functools.partial(lambda acc, slope: acc * slope, slope=0.5)
    function = {
        "global": by_global,
        "closure": lambda acc: leaky_relu(acc, negative_slope=slope),
        "attribute": lambda acc: acc * settings.slope,
        "partial": partial,
    }[kind]
    config = "mma tokens=8 channels=32"
    forward = torch.compile(
        lambda: problem.run(function, config=config),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager",
    )
    for slope in (0.5, 0.25, 2.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        settings.slope = partial.keywords["slope"] = slope
        assert_same(forward(), problem.expected(function))


class Scaled(torch.nn.Module):
    def __init__(self, problem, kind):
        super().__init__()
        self.problem, self.kind, self.scale = problem, kind, 0.5
        self.activation = torch.nn.LeakyReLU(0.5)

    def method(self, acc):
        return acc * self.scale

    def epilogue(self):
        functions = {
            "lambda": lambda acc, factor=1: acc * (self.scale * factor),
            "method": self.method,
        }
        return functions.get(self.kind, self.activation)

    def forward(self):
        return self.problem.run(self.epilogue(), config="mma tokens=8 channels=32")


@pytest.mark.parametrize("kind", ["lambda", "method", "module"])
def test_an_epilogue_that_holds_a_module(simulate, kind):
    layer = Scaled(Problem(simulate("sm_80").device, 2, N), kind)
    forward = torch.compile(layer, fullgraph=True, backend="eager")
    for value in (0.5, 0.25, 2.0):
        layer.scale = layer.activation.negative_slope = value
        assert_same(forward(), layer.problem.expected(layer.epilogue()))


def test_a_value_that_compiled_code_assigns_is_refused():
    layer = Scaled(Problem(torch.device("cpu"), 2, N), "method")

    @torch.compile(backend="eager")
    def forward():
        layer.scale = 3.0
        return layer.problem.run(layer.method)

    with pytest.raises(Exception, match="reads `scale`, which the compiled code assigns"):
        forward()


@pytest.mark.parametrize("kind", ["dict", "list", "cell", "object"])
def test_so_is_any_other_value_that_it_assigns(kind):
    class Settings:
        gain = 1.0

    def times_gain(holder, acc):
        return acc * holder.gain

    def assign():
        nonlocal gain
        table["gain"] = items[0] = settings.gain = gain = 3.0

    table, items, gain, settings = {"gain": 1.0}, [1.0], 1.0, Settings()
    function = {
        "dict": lambda acc: acc * table["gain"],
        "list": lambda acc: acc * items[0],
        "cell": lambda acc: acc * gain,
        "object": lambda acc: times_gain(settings, acc),
    }[kind]
    problem = Problem(torch.device("cpu"), 2, N)
    forward = torch.compile(lambda: assign() or problem.run(function), backend="eager")
    with pytest.raises(Exception, match="which the compiled code assigns"):
        forward()


def test_a_refusal_reaches_the_caller():
    problem = Problem(torch.device("cpu"), 2, N)
    forward = torch.compile(lambda: problem.run(lambda acc: acc.cumsum(-1)), backend="eager")
    with pytest.raises(Exception, match="cannot fuse `cumsum`"):
        forward()


def test_the_operator_needs_only_the_text_of_a_graph(kernel_target):
    def function(acc, residual):
        return (acc + residual).T, acc.amax(-1), (acc > 0).T.contiguous()

    kernel_target.allow_unfenced_weights()
    problem = Problem(kernel_target.device, 3, N)
    residual, w = eighths(3, N, device=kernel_target.device), problem.w
    text = find_graph(function, N, ((TOKENS, N),), (torch.float32,)).text
    arguments = problem.x, w._packed, w._cell.text, problem.bias, text, [residual], torch.float32
    results = operators.fused_linear(*arguments, False, None)
    assert_same(results, problem.expected(function, [residual]))
    report = torch.library.opcheck(operators.fused_linear, (*arguments, False, None))
    assert set(report.values()) == {"SUCCESS"}


@one_architecture
def test_export(target):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = pm.Linear(problem.w, problem.bias)

        def forward(self, x, residual):
            w, bias = self.layer.weight, self.layer.bias
            return pm.linear(x, w, bias, epilogue=torch.add, operands=(residual,))

    problem = Problem(target.device, 5, N)
    residual, tokens = eighths(5, N, device=target.device), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Block(), (problem.x, residual), dynamic_shapes=[tokens, tokens])
    y = program.module()(problem.x[:3], residual[:3])
    assert_same(y, (problem.acc + residual.cpu())[:3])


@one_architecture
def test_gradients(target):
    def function(acc, residual, gain):
        return pm.swiglu(acc * gain) + residual

    def gradients(forward, *leaves):
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        return torch.autograd.grad(forward(*leaves).sum(), leaves)

    problem = Problem(target.device, 3, N)
    dense = problem.w.dequantize(torch.float32)
    operands = [eighths(*shape, device=target.device) for shape in [(3, N // 2), (N,)]]
    leaves = problem.x, problem.bias, *operands
    ours = gradients(
        lambda x, bias, *rest: pm.linear(x, problem.w, bias, epilogue=function, operands=rest),
        *leaves,
    )
    theirs = gradients(
        lambda x, bias, *rest: function(x @ dense.T + bias, *rest),
        *(leaf.float() for leaf in leaves),
    )
    assert_same(ours, theirs, 1e-4)


def test_replaying_a_cuda_graph(cuda):
    problem = Problem(cuda, 37, 4096, k=1024)
    residual = torch.zeros(37, 4096, dtype=torch.bfloat16, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # never run before
        results = problem.run(residual_and_squares, [residual])
    for seed in range(3):
        residual.copy_(eighths(37, 4096, device=cuda, seed=seed))
        graph.replay()
        assert_same(results, problem.expected(residual_and_squares, [residual]), 1e-5)


def test_inductor(cuda):
    problem = Problem(cuda, 7, N)
    operands = [eighths(7, N, device=cuda)]
    forward = torch.compile(lambda: problem.run(residual_and_squares, operands), fullgraph=True)
    assert_same(forward(), problem.expected(residual_and_squares, operands))
