"""The built-in gates stay fused when they need gradients, and those agree with float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import packmul as pm
from packmul import planner
from packmul.epilogues.gates import gate_graph, with_sums
from packmul.kernels import Config
from packmul.kernels.launch import Buffer
from packmul.models.gating import reglu, squared_relu, tanh_geglu
from packmul.ops import gated, prepared
from packmul.ops.matmul import LinearCall
from tests.epilogues.checking import one_architecture
from tests.experts import Experts, grouped_product, layer_product
from tests.ops.test_gradients import assert_gradients, leaves
from tests.reference import HALF_DTYPES, Codes, normal, random_codes, small_integers

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GATES = [pm.swiglu, pm.geglu, pm.clamped_swiglu, tanh_geglu, reglu]
M, N, K = 5, 48, 128


def name_of(value):
    return getattr(value, "__name__", str(value))


each_gate = pytest.mark.parametrize("gate", GATES, ids=name_of)
each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
one_kernel_architecture = pytest.mark.parametrize(
    "target",
    [pytest.param("sim-sm90", marks=pytest.mark.sim), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


class Layer:
    """Float32 holds its sums exactly. Some of them lie beyond the limits of `clamped_swiglu`."""

    def __init__(self, device, gate=pm.swiglu, dtype=BF16, n=N, lead=(M,)):
        codes = random_codes(n, K, dtype, exact=True)
        self.device, self.gate, self.w, self.dense = device, gate, codes.pack(device), codes.dense()
        self.given = small_integers(*lead, K, dtype=dtype) / 8, normal(n, dtype=dtype).float()
        self.dy = normal(*lead, n // 2, dtype=dtype, seed=2)

    def __call__(self, x, bias, **options):
        return pm.linear(x, self.w, bias, epilogue=self.gate, **options)

    def exact(self, x, bias):
        return self.gate(x @ self.dense.T + bias)

    def check(self, forward=None, tolerance=None):
        """Returns the result, and the arguments with their gradients."""
        ours, exact = leaves(self.given, self.device), leaves(self.given)
        y = (forward or self)(*ours)
        y.backward(self.dy.to(y))
        self.exact(*exact).backward(self.dy.double())
        assert_gradients(ours, exact, tolerance or 2 * torch.finfo(self.dy.dtype).eps)
        return y, ours


class Operators(TorchDispatchMode):
    """Notes each of packmul's operators, with the dtype of its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "packmul":
            self.seen.append((function.overloadpacket.__name__, args[0].dtype))
        return function(*args, **(kwargs or {}))


@one_architecture
@each_gate
def test_each_gate(target, gate):
    layer = Layer(target.device, gate)
    y, ours = layer.check()
    with torch.no_grad():
        assert y.equal(layer(*ours))


@each_dtype
def test_each_pipeline_gives_the_bits_of_inference_every_time(kernel_target, dtype):
    layer = Layer(kernel_target.device, dtype=dtype)
    layer.given = normal(M, K, dtype=dtype) / 4, layer.given[1]
    (y, first), (_, second) = layer.check(), layer.check()
    assert all(a.grad.equal(b.grad) for a, b in zip(first, second, strict=True))
    with torch.no_grad():
        assert y.equal(layer(*first))


def test_training_takes_the_configuration_that_was_tuned_for_inference(simulate, monkeypatch):
    target, tuned = simulate("sm_90"), Config.parse("mma tokens=8 channels=64")
    layer = Layer(target.device)

    def lookup(request):
        return tuned if request.types.epilogue.formula.graph.single else None

    monkeypatch.setattr(planner.table, "lookup", lookup)
    layer(*leaves(layer.given, target.device))
    assert target.gpu.launches[-1].binary.name.startswith("packmul_mma")


@one_kernel_architecture
@each_dtype
def test_the_backward_pass_is_one_small_kernel_and_one_matmul_in_16_bits(target, dtype):
    layer, saved = Layer(target.device, dtype=dtype), []
    with Operators() as made:
        layer.check()
    assert made.seen == [(x, dtype) for x in ("gated_linear", "gate_gradient", "input_gradient")]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(*leaves(layer.given, target.device))
    (sums,) = [each for each in saved if each.data_ptr() != layer.w._packed.data_ptr()]
    assert (sums.shape, sums.dtype) == ((M, N), BF16 if dtype == BF16 else F32)


@one_kernel_architecture
@each_gate
def test_the_derivatives_of_sums_of_every_size(target, gate):
    sizes = torch.cat([torch.logspace(-12, 30, 22, base=2), torch.linspace(0, 10, 21)])
    values = torch.cat([-sizes, sizes])
    pairs = torch.stack(torch.meshgrid(values, values[3::11], indexing="xy"), -1)
    sums, dy = pairs.flatten(1), normal(*pairs.shape[:2], dtype=F32)
    (exact,) = leaves([sums])
    gate(exact * (1 - 2**-40)).backward(dy.double())  # a sum at a limit counts as within it
    (found,) = gated.gate_gradient(dy.to(target.device), sums.to(target.device), gate.__name__, F32)
    # Each derivative is the other sum, or a bounded function of it, times one of about 1 or less.
    factors = (pairs.flip(-1).abs() + 1) * dy.abs()[..., None]
    # A GPU's reciprocal may be an ulp off, which the slope of tanh_geglu magnifies to 3e-6.
    assert ((found.cpu() - exact.grad).abs() <= 5e-6 * factors.flatten(1)).all()


@one_kernel_architecture
def test_a_checkpoint_may_repeat_an_operator_eagerly(target):
    def forward(x, bias):
        with Operators():
            return checkpoint(layer, x, bias, use_reentrant=False)

    (layer := Layer(target.device, lead=(2, 3))).check(forward)


def ones(device, dtype, factors):
    """Returns a weight with one column, which holds these numbers."""
    codes = torch.full((len(factors), 1), 9, dtype=torch.uint8)
    return Codes(codes, torch.tensor(factors, dtype=dtype)[:, None]).pack(device)


@one_architecture
def test_rounding_moves_no_sum_across_a_limit(target):
    near = [7 - 2**-10, 7 + 2**-10]
    bias = torch.tensor([[gate, sign * up] for gate in near for up in near for sign in (-1, 1)])
    (ours,), (exact,) = leaves([bias.flatten()], target.device), leaves([bias.flatten()])
    x, w = torch.zeros(1, 1, dtype=BF16, device=target.device), ones(target.device, BF16, [1] * 16)
    pm.linear(x, w, ours, epilogue=pm.clamped_swiglu).sum().backward()
    pm.clamped_swiglu(exact).sum().backward()
    assert_gradients([ours], [exact], 2**-7)


@one_architecture
def test_float16_overflows_only_where_a_result_does(target):
    """The first token's gate lies beyond float16, and so does the gradient of its up."""
    factors, device = [2.0**10, 2.0**-14, -(2.0**10), 1], target.device
    given = torch.tensor([[200], [2**-8], [200], [1]], dtype=F16), torch.zeros(4)
    dy = torch.tensor([[100, 1], [1, 1], [6e4, 0], [torch.inf, 0]], dtype=F16)
    ours, exact = leaves(given, device), leaves(given)
    y = pm.linear(ours[0], ones(device, F16, factors), ours[1], epilogue=pm.swiglu)
    wanted = pm.swiglu(exact[0] * torch.tensor(factors) + exact[1])
    torch.testing.assert_close(y.cpu(), wanted.half())
    (dx,) = torch.autograd.grad(y, ours[0], dy.to(device), retain_graph=True)
    assert not dx[2:].isfinite().any()  # which a loss scaler looks for

    y[:2].backward(dy[:2].to(device))
    wanted[:2].backward(dy[:2].double())
    assert exact[1].grad[1] > 2**16
    assert dx[:2].equal(ours[0].grad[:2])
    for found, each in zip(ours, exact, strict=True):
        torch.testing.assert_close(found.grad.cpu().double(), each.grad, rtol=2**-9, atol=2**-20)


@one_kernel_architecture
@pytest.mark.parametrize("pairs", [4 * 600, 601])
def test_a_long_row_of_float16_finds_its_unit_anywhere(target, pairs):
    sums, dy = normal(3, 2 * pairs, dtype=F32), normal(3, pairs, dtype=F16, seed=2)
    sums[0, -2], sums[1, 1000] = 2.0**40, 2.0**25
    (exact,) = leaves([sums])
    pm.swiglu(exact).backward(dy.double())
    found, units = gated.gate_gradient(dy.to(target.device), sums.to(target.device), "swiglu", F16)
    assert units[2] == 1
    torch.testing.assert_close(found.cpu(), (exact.grad / units.cpu()).half())
    assert found.isfinite().all()
    assert (found[:2].abs().amax(1) >= 2**14).all()


@one_architecture
def test_a_float32_result_keeps_a_float32_gradient(target):
    layer = Layer(target.device)
    ours, exact = leaves(layer.given, target.device), leaves(layer.given)
    layer(*ours, out_dtype=F32).backward(layer.dy.to(target.device, F32))
    layer.exact(*exact).backward(layer.dy.double())
    assert_gradients(ours[1:], exact[1:], 1e-5)
    assert_gradients(ours[:1], exact[:1], 2**-8)


@one_architecture
@pytest.mark.parametrize(("n", "lead"), [(2, ()), (22, (2, 3))])
def test_any_shape(target, n, lead):
    y, _ = Layer(target.device, n=n, lead=lead).check(tolerance=2**-5)
    assert y.shape == (*lead, n // 2)


@one_architecture
def test_no_tokens(target):
    layer = Layer(target.device, lead=(2, 0))
    x, bias = leaves(layer.given, target.device)
    layer(x, bias).sum().backward()
    assert x.grad.shape == (2, 0, K)
    assert bias.grad.equal(torch.zeros_like(bias))


@one_architecture
def test_any_strides(target):
    layer = Layer(target.device)
    x, bias = leaves(layer.given, target.device)
    y = layer(x.T.contiguous().T, bias)
    wide = normal(M * N + 1, dtype=BF16).to(target.device)
    shifted, sliced = wide[1:].view(-1, N // 2)[:M], wide[:-1].view(M, N)
    for dy in (shifted, sliced[:, ::2], wide[:1].expand_as(y), wide[:-1].view(N, M)[::2].T):
        found, wanted = (
            torch.autograd.grad(y, x, each, retain_graph=True)[0]
            for each in (dy, dy.clone(memory_format=torch.contiguous_format))
        )
        assert found.equal(wanted)


@one_architecture
def test_the_result_can_be_written_to(target):
    layer = Layer(target.device, lead=(1, M))
    layer.check(lambda *given: layer(*given).add_(1))


@one_architecture
@each_dtype
def test_autocast(target, dtype):
    layer = Layer(target.device, dtype=dtype)
    layer.given = [each.float() for each in layer.given]
    with torch.autocast(target.device.type, dtype):
        y, (x, _) = layer.check()
    assert (y.dtype, x.grad.dtype) == (dtype, F32)


@one_architecture
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    layer = Layer(target.device)
    _, plain = layer.check()
    _, ours = layer.check(lambda *given: checkpoint(layer, *given, use_reentrant=reentrant))
    assert all(a.grad.equal(b.grad) for a, b in zip(plain, ours, strict=True))


@one_architecture
@pytest.mark.parametrize(("gate", "dtype"), [(pm.swiglu, F16), (tanh_geglu, BF16)], ids=name_of)
def test_one_compiled_graph_serves_every_token_count(target, gate, dtype):
    graphs, w = [], Layer(target.device, gate, dtype).w

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def forward(x, bias):
        return pm.linear(x, w, bias, epilogue=gate)

    torch.compiler.reset()
    compiled = torch.compile(forward, backend=backend, fullgraph=True, dynamic=True)
    for m in (M, 7):
        Layer(target.device, gate, dtype, lead=(m,)).check(compiled)
    (graph,) = graphs
    assert ("gated_linear" in graph.code) == (target.gpu is not None)


@one_kernel_architecture
@each_dtype
def test_the_operators_keep_torchs_rules(target, dtype):
    target.allow_unfenced_weights()
    layer, rules = Layer(target.device, dtype=dtype), ("test_schema", "test_faketensor")
    x, bias = (each.to(target.device) for each in layer.given)
    call = x, layer.w._packed, layer.w._cell.text, bias, dtype, False, None, None, None, "swiglu"
    y, sums = gated.gated_linear(*call)
    for operator, given in (
        (gated.gated_linear, call),
        (gated.gate_gradient, (y, sums, "reglu", dtype)),
    ):
        assert {*torch.library.opcheck(operator, given, test_utils=rules).values()} == {"SUCCESS"}


@one_architecture
@pytest.mark.parametrize(
    ("gate", "dtype"), [(pm.swiglu, F16), (pm.clamped_swiglu, BF16)], ids=name_of
)
@pytest.mark.parametrize("power", [1, 2])
def test_second_derivatives(target, gate, dtype, power):
    """With a power of 1, the result itself gets no gradient the second time."""
    layer = Layer(target.device, gate, dtype)
    ours, exact = leaves(layer.given, target.device), leaves(layer.given)
    for y, inputs in (layer(*ours), ours), (layer.exact(*exact), exact):
        loss = (y if power == 1 else (y / 16).square()).sum()
        dx, dbias = torch.autograd.grad(loss, inputs, create_graph=True)
        ((dx / 64).square().sum() + (dbias / 16).square().sum()).backward()
    assert_gradients(ours, exact, 4 * torch.finfo(dtype).eps)


@one_architecture
@pytest.mark.parametrize("dtype", [F16, torch.int8], ids=str)
def test_8_bit_activations(target, dtype):
    """x lies on its grid, so rounding it changes nothing."""
    experts, device = Experts(1, N, K, F16), target.device
    w, dy = experts.pack(device, activations="int8")[0], normal(M, N // 2, dtype=F16)
    codes, scales = small_integers(M, K, dtype=torch.int8) * 31, torch.full((M, 1), 2.0**-8)
    codes[:, 0] = 127
    given = [(codes * scales).half() if dtype == F16 else scales, experts.bias[0].float()]
    ours, exact = leaves(given, device), leaves(given)
    x, x_scales = (ours[0], None) if dtype == F16 else (codes.to(device), ours[0])
    pm.linear(x, w, ours[1], x_scales=x_scales, epilogue=pm.swiglu).backward(dy.to(device))
    x = exact[0] if dtype == F16 else codes * exact[0]
    pm.swiglu(x @ experts.dense[0].T + exact[1]).backward(dy.double())
    assert_gradients(ours, exact, 2**-6)


@one_architecture
@each_dtype
def test_experts_with_act_order(target, dtype):
    """One of them is empty, and the last row belongs to none."""
    ends, device = [2, 2, 5], target.device
    experts, dy = (
        Experts(3, N, 256, dtype, ordered=True, size=1 / 8),
        normal(6, N // 2, dtype=dtype),
    )
    given = [normal(6, 256, dtype=dtype), experts.bias.float()]
    ours, exact, offsets = leaves(given, device), leaves(given), torch.tensor(ends, device=device)
    y = pm.grouped_linear(ours[0], experts.pack(device), offsets, ours[1], epilogue=pm.swiglu)
    y.backward(dy.to(device))
    experts.bias = exact[1]
    pm.swiglu(grouped_product(exact[0], experts, ends)).backward(dy.double())
    assert_gradients(ours, exact, 2 * torch.finfo(dtype).eps)


@one_architecture
def test_moe(target):
    first, second = Experts(3, 256, K, size=1 / 8), Experts(3, K, 128, size=1 / 8, seed=1)
    ids, dy = torch.tensor([[0, 2], [-1, 2], [2, 0]]), normal(3, K, dtype=BF16, seed=5)
    given = [normal(3, K, dtype=BF16), normal(3, 2, dtype=F32), first.bias.float()]
    ours, exact, device = leaves(given, target.device), leaves(given), target.device
    routed = first.pack(device), second.pack(device), ids.to(device), ours[1]
    with Operators() as made:
        y = pm.moe(ours[0], *routed, gate_up_bias=ours[2], down_bias=second.bias.to(device))
        y.backward(dy.to(device))
    assert (("gate_gradient", BF16) in made.seen) == (target.gpu is not None)
    first.bias = exact[2]
    layer_product(exact[0], first, second, ids, exact[1], pm.swiglu)[0].backward(dy.double())
    assert_gradients(ours, exact, 2**-6)


@one_kernel_architecture
def test_other_functions_run_in_torch_whatever_their_name(target):
    def swiglu(acc):
        return acc[..., 0::2] - acc[..., 1::2]

    Layer(target.device, swiglu).check()
    layer = Layer(target.device, squared_relu)
    layer.dy = layer.dy.repeat(1, 2)
    layer.check()


@each_gate
def test_an_odd_number_of_rows_is_refused(simulate, gate):
    layer = Layer(simulate("sm_90").device, gate, n=3)
    with pytest.raises((ValueError, NotImplementedError), match=r"must be even|cannot"):
        layer(*leaves(layer.given, layer.device))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_longest_gate_keeps_its_sums_without_spilling(simulate, architecture):
    """On the tile that inference takes for many tokens."""
    target, gate, m, n = simulate(architecture), pm.clamped_swiglu, 8192, 4096
    w, graph = Layer(target.device, n=n).w, gate_graph(gate, n, 0)
    both = with_sums(graph, gate.__name__, "bfloat16")
    call = gated.GatedCall(LinearCall(w._cell.text, both.text, BF16, False, None), graph.text)
    inputs = Buffer((m, K), (K, 1), BF16, 0), Buffer.of(w._packed, 1), None, None, None
    recipe = prepared.record(call, target.hardware, lambda *ask: planner.plan(*ask).kernel, inputs)
    (launch,) = recipe.steps
    assert launch.kernel.binary().is_clean


def test_both_passes_replay_from_a_cuda_graph(cuda):
    layer, graph = Layer(cuda, n=4096, lead=(300,)), torch.cuda.CUDAGraph()
    _, given = layer.check()
    dy = layer.dy.to(cuda)

    def step():
        ours = [each.detach().requires_grad_() for each in given]
        return torch.autograd.grad(layer(*ours), ours, dy)

    with torch.cuda.graph(graph):
        replayed = step()
    dy.neg_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
