"""Gradients against float64: of every format, of experts, and under torch's tools."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import packmul as pm
from packmul.ops import gradients, operators, scratch_gradients
from tests.block_scaled import NAMES, Operand
from tests.epilogues.checking import one_architecture
from tests.experts import Experts, grouped_product, layer_product
from tests.reference import HALF_DTYPES, Codes, normal, random_codes, small_integers
from tests.targets import kernel_targets, targets
from tests.weight import variants
from tests.weight.samples import assert_product
from tests.weight.variants import BF16, E8M0, F16, F32, each_variant

N, K = 40, 200
CUBLAS = "cublas tokens=352 channels=128"
each_route = pytest.mark.parametrize("config", [None, CUBLAS], ids=["kernel", "cublas"])


def input_gradient(dy, w, dtype=None, offsets=None):
    """Without a forward pass. With so few tokens, the planner picks a kernel of ours."""
    dy, offsets = (each if each is None else each.to(w.device) for each in (dy, offsets))
    return operators.input_gradient(dy, w._packed, w._cell.text, dtype or dy.dtype, offsets).cpu()


def with_config(config, dy, w, dtype=None, offsets=None):
    dy, offsets = (each if each is None else each.to(w.device) for each in (dy, offsets))
    return gradients.of_input(dy, w._packed, w._cell.text, dtype or dy.dtype, offsets, config).cpu()


def leaves(tensors, device=None):
    """On the device, or else in float64."""
    return [t.detach().to(device or torch.float64, copy=True).requires_grad_() for t in tensors]


def assert_gradients(ours, exact, tolerance):
    """The tolerance is relative to the largest element of each."""
    for found, wanted in zip(ours, exact, strict=True):
        atol = tolerance * wanted.grad.abs().max().item()
        assert atol > 0
        torch.testing.assert_close(found.grad.cpu().double(), wanted.grad, rtol=0, atol=atol)


# The simulator takes one dtype for most formats. Each kind meets both: groups, rows, zeros,
# offsets, two levels of scales, and floats.
IN_FP16 = {"int2-float-zeros", "int4-96", "int5-offsets", "q6_k", "ternary-tensor", "fp6", "mxfp4"}
IN_BOTH = {"act-order", "nvfp4"}


@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        pytest.param(target, name, dtype, marks=marks)
        for target, marks in [("cpu", ()), ("sim-sm90", pytest.mark.sim), ("gpu", pytest.mark.gpu)]
        for name in each_variant.args[1]
        for dtype in HALF_DTYPES
        if target != "sim-sm90" or name in IN_BOTH or (name in IN_FP16) == (dtype == F16)
    ],
    indirect=["target"],
    ids=str,
)
def test_every_format(target, name, dtype):
    v, dy = variants.variant(name, N, K), normal(5, N, dtype=dtype)
    w = v.pack(target.device)
    for dx in input_gradient(dy, w), with_config(CUBLAS, dy, w):
        assert_product(dx if w._order is None else dx[:, w._order.places().cpu()], dy, v.values.T)


@pytest.mark.parametrize(
    ("activations", "format", "size", "zeros"),
    [
        ("fp8", "int4", 128, None),
        ("fp8", "int3", 32, "integer"),
        ("fp8", "fp4", 64, None),
        ("fp8", "fp8", None, None),
        ("fp8", "fp8_e5m2", 128, None),
        ("int8", "int4", 32, None),
        ("int8", "int7", 64, "integer"),
        ("int8", "int8", None, None),
    ],
)
@one_architecture
def test_weights_with_8_bit_activations(target, activations, format, size, zeros):
    v = variants.build(N, K, format, size, zeros=zeros)
    w, dy = v.pack(target.device, activations=activations), normal(5, N, dtype=BF16)
    assert_product(input_gradient(dy, w, F32), dy, v.values.T)  # for an x that comes quantized
    for dtype in (BF16, F16, F32):
        assert_product(with_config(CUBLAS, dy, w, dtype), dy, v.values.T)


@one_architecture
def test_fp8_in_blocks_and_folded_mxfp4(target):
    dense, dy = normal(N + 128, K, dtype=BF16), normal(5, N + 128, dtype=BF16)
    codes = pm.quantize(dense, "fp8", group_size=128).unpack()
    codes["scales"] = codes["scales"][::128].repeat_interleave(128, 0)[: len(dense)]
    weights = {
        "blocks": pm.pack(**codes | {"activations": "fp8", "activation_scale": "group"}),
        "selectors": pm.quantize(dense, "mxfp4", activations="fp8"),
    }
    for arrangement, w in weights.items():
        values, w = w.dequantize(F32).double(), w.to(target.device)
        assert target.gpu is None or w._layout.arrangement == arrangement
        for dx in input_gradient(dy, w), with_config(CUBLAS, dy, w):
            assert_product(dx, dy, values.T)


@pytest.mark.parametrize(
    ("architecture", "name", "activations"),
    [
        *((architecture, name, name) for architecture in ("sm_80", "sm_120") for name in NAMES),
        ("sm_100", "mxfp4", "mxfp8"),  # its layouts and its backward pipeline are those of sm_120
    ],
)
def test_weights_with_block_scaled_activations(simulate, architecture, name, activations):
    weight, dy = Operand(name, N, K), small_integers(5, N, dtype=F16)
    w = weight.as_weight(simulate(architecture).device, activations)
    for dx in input_gradient(dy, w), with_config(CUBLAS, dy, w):
        assert dx.equal((dy.double() @ weight.values).half())


@pytest.mark.parametrize("format", ["fp6", "fp8_e5m2"])
def test_other_floats_with_mxfp8_activations(simulate, format):
    v, dy = variants.build(N, K, format, 32, E8M0), normal(5, N, dtype=BF16)
    w = v.pack(simulate("sm_100").device, activations="mxfp8")
    for dx in input_gradient(dy, w), with_config(CUBLAS, dy, w):
        assert_product(dx, dy, v.values.T)


@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@targets("sm90")
def test_rows_far_outside_fp16(target, dtype, group_size):
    """Each token meets one row, with a float32 gradient that undoes the row's size."""
    codes = random_codes(N, K, F32, group_size=group_size, exact=True)
    sizes = 2.0 ** torch.arange(-60, 60, 3)
    codes.scales *= sizes[:, None]
    dy = torch.diag(1 / sizes)
    for config in None, CUBLAS:
        dx = with_config(config, dy, codes.pack(target.device), dtype)
        assert dx.equal((dy.double() @ codes.dense()).to(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@targets("sm80", "sm90")
def test_scales_that_span_more_than_fp16(target, dtype):
    codes = random_codes(N, 256, F32, exact=True)
    codes.scales *= torch.tensor([2.0**-10, 2.0**30])
    w, dy = codes.pack(target.device), torch.eye(N) * torch.tensor([2.0**-30, 1]).repeat(N // 2)
    assert w._layout.wide_scales == (target.gpu is not None)
    for dx in input_gradient(dy, w, dtype), with_config(CUBLAS, dy, w, dtype):
        assert dx.equal((dy.double() @ codes.dense()).to(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@targets("sm90")
def test_a_float32_gradient_keeps_its_precision(target, dtype):
    weight = Codes(torch.full((2, 1), 9, dtype=torch.uint8), torch.ones(2, 1))
    dy = torch.tensor([[1 + 2.0**-13, -1]])
    for config in None, CUBLAS:
        assert with_config(config, dy, weight.pack(target.device), dtype).item() == 2.0**-13


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@targets("sm90")
def test_an_overflow_shows_in_its_own_token_alone(target, dtype):
    """A loss scaler looks for it."""
    codes, dy = random_codes(N, K, dtype, exact=True), small_integers(4, N, dtype=dtype)
    dy[0, 3], dy[1, 5], dy[2] = torch.inf, torch.nan, 0
    for config in None, CUBLAS:
        dx = with_config(config, dy, codes.pack(target.device))
        assert not dx[:2].isfinite().any()
        assert dx[2:].equal((dy[2:].double() @ codes.dense()).to(dtype))


def test_any_shape_and_strides(target):
    for n, k in [(1, 1), (17, 129)]:
        codes = random_codes(n, k, BF16, exact=True)
        w, dy = codes.pack(target.device), small_integers(n, 3, dtype=BF16).to(target.device).T
        for each in (dy, dy[0], dy[:0], dy[:1, :1].expand(2, 3, n)):
            assert input_gradient(each, w).equal((each.cpu().double() @ codes.dense()).to(BF16))
        assert with_config(CUBLAS, dy, w).equal((dy.cpu().double() @ codes.dense()).to(BF16))


class Allocations(TorchDispatchMode):
    """Notes the largest tensor that is made, and refuses to bring a number to the host."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in function.tags
        result = function(*args, **(kwargs or {}))
        widens = function is torch.ops.aten._to_copy.default  # as the simulator's cuBLAS does
        if isinstance(result, torch.Tensor) and not (function.is_view or widens):
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@kernel_targets("sm90")
def test_the_scratch_is_bounded(kernel_target, dtype):
    config, limit = "cublas tokens=64 channels=256", 2 * 128 * 256
    codes, dy = random_codes(128, 600, dtype, exact=True), small_integers(70, 128, dtype=dtype)
    w = codes.pack(kernel_target.device)
    for rows in (dy[:3], dy):
        with Allocations() as made:
            dx = gradients.of_input(rows.to(w.device), w._packed, w._cell.text, dtype, None, config)
        assert limit // 2 <= made.largest <= max(limit, dx.nbytes)
        assert dx.cpu().equal((rows.double() @ codes.dense()).to(dtype))


def test_the_kernel_needs_no_scratch(kernel_target):
    w, dy = random_codes(128, 256, BF16).pack(kernel_target.device), normal(3, 128, dtype=BF16)
    with Allocations() as made:
        dx = gradients.of_input(dy.to(w.device), w._packed, w._cell.text, BF16, None)
    assert made.largest == dx.nbytes


@one_architecture
@each_route
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        ([1, 1, 1], [1, 1, 1]),
        ([0, 0, 0], [0, 0, 0]),
        ([0, 700, 700], [0, 700, 700]),
        ([336, 337, 690], [336, 337, 690]),  # M-tiles have 352 rows
        ([352, 353, 700], [352, 353, 700]),
        ([-5, 2**40, 3], [0, 700, 700]),
        ([9, 4, 20], [9, 9, 20]),
    ],
)
def test_experts(target, monkeypatch, config, dtype, offsets, ends):
    monkeypatch.setattr(scratch_gradients, "SCRATCH_BYTES", 2 * 4 * 352 * 128)  # two M-tiles
    m, experts = 1 if ends == [1, 1, 1] else 700, Experts(3, 24, 130, dtype)
    if config is None and target.simulated and m > 1:  # a tenth of the rows is quicker
        m, offsets, ends = 70, [each // 10 for each in offsets], [each // 10 for each in ends]
    dy, offsets = small_integers(m, 24, dtype=dtype), torch.tensor(offsets)
    wanted, sums = torch.zeros(m, 130, dtype=dtype), torch.zeros(3, 24)
    for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        wanted[start:end] = dy[start:end].double() @ experts.dense[e]
        sums[e] = dy[start:end].float().sum(0)
    dy[ends[-1] :] = torch.nan
    assert with_config(config, dy, experts.pack(target.device), offsets=offsets).equal(wanted)
    found = operators.bias_gradient(dy.to(target.device), offsets.to(target.device))
    assert found.cpu().equal(sums)


@one_architecture
@each_route
@pytest.mark.parametrize("name", ["nvfp4", "codebook"])
def test_each_expert_has_its_own_factors(target, config, name):
    v, dy = variants.experts(name, 3, N, K), normal(9, N, dtype=F16)
    dx = with_config(config, dy, v.pack(target.device), offsets=torch.tensor([3, 6, 9]).int())
    for e in range(3):
        assert_product(dx[3 * e : 3 * e + 3], dy[3 * e : 3 * e + 3], v.values[e].T)


@each_route
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_the_host_never_reads_the_offsets(simulate, monkeypatch, config, dtype):
    w = Experts(3, N, K).pack(simulate("sm_90").device)
    dy, offsets = small_integers(9, N, dtype=dtype), torch.tensor([2, 2, 8])
    monkeypatch.delattr(gradients.cpu, "expert_rows")  # which would call `tolist`
    with Allocations() as made:
        gradients.of_input(dy, w._packed, w._cell.text, dtype, offsets, config)
        gradients.of_biases(dy, offsets)
    assert made.largest


def block(acc, residual, gain, by_token, number, mask, plain):
    h = pm.swiglu(acc * gain * by_token) * number + torch.where(mask, residual, plain)
    return h, h.square().mean(-1), acc.sum(0)


def recomputed(reentrant):
    return lambda f: lambda *args: checkpoint(f, *args, use_reentrant=reentrant)


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")


TOOLS = {
    "eager": lambda f: f,
    "compiled": compiled,
    "checkpoint": recomputed(False),
    "reentrant": recomputed(True),
}
each_tool = pytest.mark.parametrize(
    ("target", "tool"),
    [
        *(("cpu", tool) for tool in TOOLS),
        pytest.param("sim-sm90", "eager", marks=pytest.mark.sim),
        *(pytest.param("gpu", tool, marks=pytest.mark.gpu) for tool in TOOLS),
    ],
    indirect=["target"],
)


@each_tool
@pytest.mark.parametrize("grouped", [False, True])
def test_the_bias_and_every_kind_of_operand(target, tool, grouped):
    """With act-order."""
    m, ends, device = 6, [2, 2, 5] if grouped else [6], target.device
    experts = Experts(len(ends), N, 256, ordered=True, size=1 / 8)
    w, offsets = experts.pack(device), torch.tensor(ends, device=device)
    w, mask = w if grouped else w[0], normal(m, N // 2, dtype=F32) > 0
    shapes = [((m, N // 2), BF16), ((N,), F32), ((m, 1), F16), ((), F32)]
    given = [normal(m, 256, dtype=BF16), experts.bias.float()]
    given += [normal(*shape, dtype=dtype, seed=i) for i, (shape, dtype) in enumerate(shapes)]
    ours, exact, own_mask = leaves(given, device), leaves(given), mask.to(device)

    def forward(x, bias, *operands):
        options = {"epilogue": block, "operands": (*operands, own_mask, 0.5), "out_dtype": F32}
        if grouped:
            return pm.grouped_linear(x, w, offsets, bias, **options)
        return pm.linear(x, w, bias[0], **options)

    sum(y.sum() for y in TOOLS[tool](forward)(*ours)).backward()
    x, experts.bias, *operands = exact
    sum(y.sum() for y in block(grouped_product(x, experts, ends), *operands, mask, 0.5)).backward()
    assert_gradients(ours, exact, 2**-7)


def gate(acc, gain):
    return pm.swiglu(acc) * gain


class Layer:
    """Of experts, as a function of all that takes a gradient."""

    def __init__(self, device, **options):
        self.first = Experts(3, 256, 128, size=1 / 8)
        self.second = Experts(3, 128, 128, size=1 / 8, seed=1)
        self.weights = self.first.pack(device, **options), self.second.pack(device, **options)
        self.ids = torch.tensor([[0, 2], [-1, 2], [2, 0]], device=device)
        self.given = [normal(3, 128, dtype=BF16), normal(3, 2, dtype=F32), normal(128, dtype=F32)]
        self.given += [self.first.bias.float(), self.second.bias.float()]

    def __call__(self, x, weights, gain, first, second):
        options = {"operands": (gain,), "gate_up_bias": first, "down_bias": second}
        return pm.moe(x, *self.weights, self.ids, weights, gate, **options)

    def exact(self, x, weights, gain, first, second):
        self.first.bias, self.second.bias = first, second
        routed = self.first, self.second, self.ids.cpu(), weights
        return layer_product(x, *routed, lambda acc: gate(acc, gain))[0]


@each_tool
def test_moe(target, tool):
    layer, dy = Layer(target.device), normal(3, 128, dtype=BF16, seed=5)
    ours, exact = leaves(layer.given, target.device), leaves(layer.given)
    TOOLS[tool](layer)(*ours).backward(dy.to(target.device))
    layer.exact(*exact).backward(dy.double())
    assert_gradients(ours, exact, 2**-6)


@one_architecture
def test_nothing_of_a_weights_size_is_kept(target):
    layer, saved = Layer(target.device), []
    ours = leaves(layer.given, target.device)
    ordered = Experts(1, 256, 256, ordered=True).pack(target.device)[0]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        pm.linear(layer(*ours).repeat(1, 2), ordered, epilogue=pm.swiglu)
    packed = {w._packed.data_ptr() for w in (*layer.weights, ordered)}
    assert packed <= {tensor.data_ptr() for tensor in saved}
    others = [t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in packed]
    assert max(others) <= 6 * 256 * 4  # the sums of gate_up's six rows


@one_architecture
@pytest.mark.parametrize("rows", [None, slice(16)])
def test_a_write_to_the_weight_between_the_passes_is_refused(target, rows):
    w, new = (random_codes(N, K, BF16, seed=seed).pack(target.device) for seed in (0, 1))
    y = pm.linear(*leaves([normal(3, K, dtype=BF16)], target.device), w)
    (w if rows is None else w[rows]).copy_(new if rows is None else new[rows])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@one_architecture
def test_gradients_that_have_no_memory(target):
    codes, dy = random_codes(N, K, BF16, exact=True), small_integers(2, 3, N, dtype=BF16)
    (x,) = leaves([normal(3, K, dtype=BF16)], target.device)
    y = pm.linear(x, codes.pack(target.device))
    (zeros,) = torch.autograd.grad(y.sgn().sum(), x, retain_graph=True)
    assert zeros.equal(torch.zeros_like(x))
    (batch,) = torch.autograd.grad(y, x, dy.to(target.device), is_grads_batched=True)
    assert batch.cpu().equal((dy.double() @ codes.dense()).to(BF16))


@one_architecture
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_autocast(target, dtype):
    codes, dy = random_codes(N, K, dtype, exact=True), small_integers(3, N, dtype=dtype)
    x, bias = leaves([normal(3, K, dtype=F32), normal(N, dtype=F32)], target.device)
    with torch.autocast(target.device.type, dtype):
        y = pm.linear(x, codes.pack(target.device), bias)
        y.backward(dy.to(target.device))
    assert y.dtype == dtype
    assert x.grad.cpu().equal((dy.double() @ codes.dense()).to(dtype).float())
    assert bias.grad.cpu().equal(dy.float().sum(0))


@one_architecture
@pytest.mark.parametrize("grouped", [False, True])
def test_second_derivatives(target, grouped):
    ends = [2, 2, 5] if grouped else [6]
    experts, offsets = Experts(len(ends), N, K), torch.tensor(ends, device=target.device)
    w, given = experts.pack(target.device), [normal(6, K, dtype=BF16), experts.bias.float()]
    ours, exact = leaves(given, target.device), leaves(given)
    experts.bias = exact[1]
    if grouped:
        y = pm.grouped_linear(ours[0], w, offsets, ours[1])
    else:
        y = pm.linear(ours[0], w[0], ours[1][0])
    for result, inputs in ((y, ours), (grouped_product(exact[0], experts, ends), exact)):
        dx, dbias = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
        (dx.square().sum() + 100 * dbias.square().sum()).backward()
    assert_gradients(ours, exact, 2**-6)


@targets("sm90")
def test_a_forward_mode_tangent_is_refused_and_not_dropped(target):
    w = pm.quantize(normal(N, K, dtype=BF16), "int4").to(target.device)
    x = normal(3, K, dtype=BF16).to(target.device)
    y = pm.linear(x, w)  # so that the call is warm
    with forward_ad.dual_level():
        assert pm.linear(x, w).equal(y)
        with pytest.raises(NotImplementedError, match="forward-mode tangent"):
            pm.linear(forward_ad.make_dual(x, x), w)


@targets("sm90")
def test_the_gradients_of_torch_func_are_refused_by_name(target):
    layer = pm.Linear(pm.quantize(normal(N, K, dtype=BF16), "int4")).to(target.device)
    x = normal(3, K, dtype=BF16).to(target.device)
    gradient = torch.func.grad(lambda x: layer(x).sum())
    for transformed in (gradient, torch.func.vmap(gradient), torch.func.jacrev(layer)):
        with pytest.raises(NotImplementedError, match=r"torch\.func .* torch\.autograd\.grad"):
            transformed(x)
    y = layer(x)
    for outer in (x, x.clone().requires_grad_()):  # the transform does not pass through the layer
        assert torch.func.grad(lambda gain, x=outer: (layer(x) * gain).sum())(y).equal(y)


def test_second_derivatives_are_refused_where_x_is_rounded():
    w = pm.quantize(normal(N, K, dtype=BF16), "int4", activations="fp8")
    x = normal(3, K, dtype=BF16).requires_grad_()
    (dx,) = torch.autograd.grad(pm.linear(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"has fp8 activations.*activations=None"):
        dx.sum().backward()


@pytest.mark.parametrize("config", [None, "cublas tokens=4096 channels=3328"])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_a_large_weight_repeats_its_bits(cuda, dtype, config):
    generator = torch.Generator(cuda).manual_seed(0)
    dense, dy = (
        torch.randn(shape, generator=generator, device=cuda, dtype=dtype)
        for shape in [(20000, 4000), (300, 20000)]
    )
    w = pm.quantize(dense, "nf4")
    dx = with_config(config, dy, w)
    assert dx.equal(with_config(config, dy, w))
    assert_product(dx[:, ::97], dy, w.dequantize(F32)[:, ::97].cpu().double().T)


def test_the_backward_pass_of_moe_replays_from_a_cuda_graph(cuda):
    """Which it could not if it waited for the device."""
    layer, graph = Layer(cuda), torch.cuda.CUDAGraph()

    def step():
        ours = [each.detach().requires_grad_() for each in given]
        return torch.autograd.grad(layer(*ours).float().square().sum(), ours)

    given = [each.to(cuda) for each in layer.given]
    step()
    with torch.cuda.graph(graph):
        replayed = step()
    layer.ids.copy_(layer.ids.flip(0).clamp(max=1))
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


def test_a_result_that_takes_a_gradient_can_be_written_to():
    w, x = pm.quantize(torch.randn(32, 64), "int4"), torch.randn(2, 3, 64, requires_grad=True)
    pm.linear(x, w).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * w.dequantize().sum(0).expand_as(x))
