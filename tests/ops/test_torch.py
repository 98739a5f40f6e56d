"""`linear` under torch.compile, torch.export, opcheck and autograd."""

import pytest
import torch

import packmul as pm
from packmul.ops import operators
from tests.experts import Experts
from tests.reference import HALF_DTYPES, assert_exact, product, random_codes, small_integers

N, K = 48, 128


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def problem(device, dtype=torch.bfloat16):
    codes = random_codes(N, K, dtype, exact=True)
    return codes.pack(device), small_integers(N, dtype=dtype, seed=2).to(device), codes.dense()


def test_one_graph_serves_every_token_count(target):
    w, bias, dense = problem(target.device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def forward(x):
        return pm.linear(x, w, bias, out_dtype=torch.float32)

    for m in (1, 7, 300):
        x = small_integers(m, K, dtype=torch.bfloat16).to(target.device)
        assert_exact(forward(x), x, dense, bias)
    assert len(graphs) == 2  # torch always sets a size of 1 apart


@pytest.mark.parametrize("route", ["pm", "functional", "module", "out"])
def test_every_route_compiles(target, route):
    w, _, dense = problem(target.device, torch.float16)
    x = small_integers(2, 3, K, dtype=torch.float16).to(target.device)
    forward = {
        "pm": lambda x: pm.linear(x, w),
        "functional": lambda x: torch.nn.functional.linear(x, w),
        "module": pm.Linear(w),
        "out": lambda x: pm.linear(x, w, out=x.new_empty(2, 3, N)),
    }[route]
    assert_exact(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), x, dense)


@pytest.mark.parametrize("ordered", [False, True])
def test_dequantize_compiles(target, ordered):
    experts = Experts(2, N, 2 * K, ordered=ordered)
    w = experts.pack(target.device)
    for weight, dense in [(w, experts.dense), (w[1], experts.dense[1])]:
        negated = torch.compile(
            lambda w: -w.dequantize(torch.float64), fullgraph=True, backend="aot_eager"
        )
        assert negated(weight).cpu().equal(-dense)
    alone = torch.compile(w.dequantize, backend="aot_eager")  # as after a graph break in a loop
    assert alone(torch.float64).cpu().equal(experts.dense)


def test_export(target):
    w, _, dense = problem(target.device, torch.float16)
    x = small_integers(5, K, dtype=torch.float16).to(target.device)
    shapes = [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(pm.Linear(w), (x,), dynamic_shapes=shapes)
    assert_exact(program.module()(x[:3]), x[:3], dense)


def test_opcheck(target):
    target.allow_unfenced_weights()
    w, bias, _ = problem(target.device)
    x = small_integers(2, 3, K, dtype=torch.bfloat16).to(target.device)
    weight, out = (w._packed, w._cell.text), x.new_empty(2, 3, N)
    learning = x.clone().requires_grad_(), *weight, bias.clone().requires_grad_()
    for operator, arguments in [
        (operators.linear, (*learning, torch.float32, False, None)),
        (operators.linear_out, (x, *weight, bias, out, False, None)),
        (operators.input_gradient, (torch.ones_like(out), *weight, x.dtype)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lead", [(5,), (2, 3)])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_gradients(target, dtype, lead, compiled):
    w, bias, dense = problem(target.device, dtype)
    x = small_integers(*lead, K, dtype=dtype).to(target.device).requires_grad_()
    dy = small_integers(*lead, N, dtype=dtype, seed=3).to(target.device)
    linear = (
        torch.compile(pm.linear, fullgraph=True, backend="aot_eager") if compiled else pm.linear
    )
    linear(x, w, bias.requires_grad_()).backward(dy)
    assert torch.equal(x.grad.cpu(), product(dy, dense.T).to(dtype))
    assert torch.equal(bias.grad, dy.reshape(-1, N).float().sum(0).to(dtype))


def test_no_dense_weight_is_kept_for_the_backward_pass(target):
    w, _, _ = problem(target.device)
    x = small_integers(3, K, dtype=torch.bfloat16).to(target.device).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        pm.linear(x, w)
    assert [tensor.data_ptr() for tensor in saved] == [w._packed.data_ptr()]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_the_call(target):
    w, _, dense = problem(target.device, torch.float16)
    x = small_integers(3, K, dtype=torch.float16).to(target.device)
    traced = torch.jit.trace(lambda x: pm.linear(x, w), x, check_trace=False)
    assert_exact(traced(-x), -x, dense)


def test_inductor_with_cuda_graphs(cuda):
    w, bias, dense = problem(cuda)

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def forward(x):
        return pm.linear(x, w, bias, out_dtype=torch.float32)

    for seed in range(4):
        x = small_integers(7, K, dtype=torch.bfloat16, seed=seed).to(cuda)
        assert_exact(forward(x), x, dense, bias)
