"""`moe`, against a loop over the experts."""

import functools

import pytest
import torch

import packmul as pm
from packmul.hardware import TCGEN05
from packmul.ops import moe, prepared
from tests.experts import Experts, layer_product
from tests.reference import normal, seeded, small_integers
from tests.replays import errors_on_two_streams
from tests.targets import kernel_targets, on_gpus, simulated, targets

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def product_gate(acc):
    """Exact on these problems, unlike the usual gates."""
    return acc[..., 0::2].clamp(-2, 2) * acc[..., 1::2].clamp(-2, 2).round()


class Layer:
    def __init__(self, device, count=4, hidden=40, inner=24, dtype=BF16, **options):
        self.device, self.count, self.hidden, self.dtype = device, count, hidden, dtype
        self.gate_up = Experts(count, 2 * inner, hidden, dtype, **options)
        self.down = Experts(count, hidden, inner, dtype, seed=9, **options)
        self.weights = self.gate_up.pack(device), self.down.pack(device)
        self.biases = {
            "gate_up_bias": self.gate_up.bias.to(device),
            "down_bias": self.down.bias.to(device),
        }

    def __call__(self, x, ids, weights, epilogue=product_gate, **options):
        x, ids, weights = (each.to(self.device) for each in (x, ids, weights))
        return pm.moe(x, *self.weights, ids, weights, epilogue, **self.biases | options)

    def inputs(self, tokens, top_k, seed=0):
        ids = torch.randint(self.count, (tokens, top_k), generator=seeded(seed))
        weights = small_integers(tokens, top_k, dtype=F32, seed=seed) / 4
        return small_integers(tokens, self.hidden, dtype=self.dtype, seed=seed + 1), ids, weights

    def expected(self, x, ids, weights, gate=product_gate, round_products=False):
        return layer_product(x, self.gate_up, self.down, ids, weights, gate, round_products)

    def check_exact(self, x, ids, weights, **options):
        y = self(x, ids, weights, **options)
        rounds = options.get("round_products", False)
        wanted = self.expected(x, ids, weights, round_products=rounds)[0].to(y.dtype)
        torch.testing.assert_close(y.cpu(), wanted, rtol=0, atol=0)
        return y


@pytest.fixture
def route(monkeypatch):
    """Returns a function that forces a way through the layer. Only "fused" has no last kernel."""

    def force(name):
        monkeypatch.setattr(moe, "_SORT_SECONDS", -1 if name == "sorted" else 1e9)
        monkeypatch.setattr(moe, "_FUSED_COMBINE_ROWS", 1 << 20 if name == "fused" else 0)
        prepared.forget()

    yield force
    prepared.forget()


@pytest.fixture(params=["sorted", "unsorted", "fused"])
def either_routing(request, route):
    route(request.param)


@pytest.mark.usefixtures("either_routing")
@pytest.mark.parametrize(
    "ids",
    [
        [[2, 0]],
        [[0, -1], [-1, -1], [3, 0]],
        [[1, 1], [1, 1], [1, 3]],
        [[4, 2], [-(2**40), 2**32 + 1], [2**31, 0]],
        [[-1, -1]],
    ],
    ids=["one token", "absent", "repeated", "out of range", "none"],
)
def test_unusual_ids(target, ids):
    layer, ids = Layer(target.device), torch.tensor(ids)
    x, _, weights = layer.inputs(*ids.shape)
    absent = (ids < 0) | (ids >= layer.count)
    y = layer.check_exact(x, ids, weights.masked_fill(absent, torch.nan))
    assert not y[absent.all(1)].any()


@pytest.mark.parametrize(("way", "dtype"), [("sorted", F16), ("unsorted", BF16), ("fused", F16)])
def test_ragged_sizes_and_narrow_routing(target, route, way, dtype):
    route(way)
    layer = Layer(target.device, 3, hidden=133, inner=19, dtype=dtype)
    x, ids, weights = layer.inputs(3, 2)
    strided = ids.int().T.contiguous().T
    layer.check_exact(x, strided, weights.to(dtype), out_dtype=F32)


@pytest.mark.parametrize("either_routing", ["sorted"], indirect=True)
@pytest.mark.usefixtures("either_routing")
class TestSorted:
    def test_all_tokens_go_to_one_expert(self, target):
        layer = Layer(target.device)
        x, ids, weights = layer.inputs(70, 1)
        layer.check_exact(x, ids.fill_(2), weights)

    @targets("sm90")
    def test_512_experts(self, target):
        layer = Layer(target.device, 512, hidden=16, inner=8)
        x, ids, weights = layer.inputs(3, 3)
        ids[0] = torch.tensor([511, 0, 511])
        layer.check_exact(x, ids, weights)

    @targets("sm90")
    def test_more_ids_than_the_sort_has_threads(self, target):
        layer = Layer(target.device, 3, hidden=16, inner=8)
        x, ids, weights = layer.inputs(12, 100)
        layer.check_exact(x, ids.masked_fill(ids + weights < 2.6, -1), weights, out_dtype=F32)

    @kernel_targets("sm90", "sm100")
    def test_tokens_may_be_copied_instead_of_gathered(self, kernel_target, monkeypatch):
        monkeypatch.setattr(moe, "_PERMUTE_CHANNELS", 0)
        monkeypatch.setattr(moe, "_PERMUTE_ROWS", 0)
        layer = Layer(kernel_target.device, hidden=133)
        x, ids, weights = layer.inputs(9, 2)
        layer.check_exact(x, ids - 1, weights)

    @kernel_targets("sm80")
    def test_the_two_matmuls_may_have_different_tiles(self, kernel_target):
        layer = Layer(kernel_target.device, 2)
        config = "mma tokens=8 channels=32 parts=4", "mma tokens=32 channels=32 persistent"
        layer.check_exact(*layer.inputs(13, 2), config=config)


@pytest.mark.parametrize("either_routing", ["fused"], indirect=True)
@pytest.mark.usefixtures("either_routing")
class TestFusedCombine:
    @pytest.mark.parametrize(
        ("kernel_target", "config"),
        [
            case
            for arch, config in [
                ("sm80", "mma tokens=8 channels=32 persistent"),
                ("sm80", "mma tokens=16 channels=128 strips=8"),
                ("sm80", "mma tokens=8 channels=48 parts=2 split=2 workspace"),
                ("sm90", "wgmma tokens=8 channels=192"),
                ("sm90", "wgmma tokens=8 channels=64 split=2"),
                ("sm100", "tcgen05 tokens=32 channels=128 strips=2 persistent paired"),
            ]
            for case in (simulated(arch, config), *on_gpus(config))
        ],
        indirect=["kernel_target"],
    )
    def test_it_follows_any_division_of_the_work(self, kernel_target, config):
        hardware = kernel_target.hardware
        offered = {"mma": True, "wgmma": hardware.has_wgmma, "tcgen05": hardware.offers(TCGEN05)}
        if not offered[config.split()[0]]:
            pytest.skip("this GPU lacks the pipeline")
        layer = Layer(kernel_target.device, 2, hidden=136, inner=136)
        x, ids, weights = layer.inputs(2, 2)
        ids[0, 0] = -1
        layer.check_exact(x, ids, weights, config=(None, config))

    @pytest.mark.parametrize(("top_k", "rounds"), [(3, False), (11, True)])
    @kernel_targets("sm90")
    def test_it_gives_the_bits_of_the_kernel(self, kernel_target, route, top_k, rounds):
        layer = Layer(kernel_target.device, size=1 / 8)
        x, ids = normal(1, layer.hidden, dtype=BF16), layer.inputs(1, top_k)[1]
        options = {"out_dtype": F32, "round_products": rounds, "batch_invariant": True}
        run = functools.partial(layer, x, ids, normal(1, top_k, dtype=F32), pm.swiglu, **options)
        fused = run()
        route("sorted")
        assert run().equal(fused)

    @pytest.mark.parametrize(("top_k", "launches"), [(1, 2), (16, 2), (17, 3)])
    def test_it_saves_a_launch_up_to_16_ids(self, simulate, top_k, launches):
        gpu, layer = simulate("sm_80").gpu, Layer("cpu", hidden=16, inner=8)
        x, ids, weights = layer.inputs(1, top_k)
        gpu.launches.clear()
        layer.check_exact(x, ids.masked_fill(weights < 0.5, -1), weights)
        assert len(gpu.launches) == launches

    @pytest.mark.parametrize("word", [1, -1])
    def test_its_counters_need_no_clearing(self, kernel_target, monkeypatch, word):
        """The second call finds what the first has left."""
        allocator = prepared.workspace_allocator

        def one_workspace(recipe, device):
            workspace = allocator(recipe, device)()
            workspace.view(torch.int64).fill_(word)
            return lambda: workspace

        monkeypatch.setattr(prepared, "workspace_allocator", one_workspace)
        layer = Layer(kernel_target.device)
        for seed in range(2):
            layer.check_exact(*layer.inputs(1, 2, seed))

    def test_graphs_on_two_streams(self, cuda):
        """No call or replay repeats the one before it, so products that are read early show."""
        layer, problems = Layer(cuda, 16, hidden=2048, inner=128), []

        def count_errors(x, ids, weights, wanted, errors):
            calls = zip(x.split(2), ids.split(2), weights.neg_().split(2), strict=True)
            y = torch.cat([layer(*each, out_dtype=F32) for each in calls])
            errors += (y != wanted.neg_()).sum()

        for seed in range(2):
            inputs = layer.inputs(60, 8, seed)
            problems.append([t.to(cuda) for t in (*inputs, layer.expected(*inputs)[0].float())])
        assert errors_on_two_streams(count_errors, problems) == [0, 0]


@pytest.mark.usefixtures("either_routing")
@pytest.mark.parametrize(
    ("dtype", "hidden", "out_dtype"), [(BF16, 40, BF16), (torch.float16, 37, F32)]
)
@targets("sm90")
def test_rounded_products(target, dtype, hidden, out_dtype):
    layer = Layer(target.device, hidden=hidden, dtype=dtype)
    layer.down.bias = layer.down.bias.float() + 1000.125  # so that neither type holds a product
    x, ids, weights = layer.inputs(2, 2)
    options = {"out_dtype": out_dtype, "down_bias": layer.down.bias.to(target.device)}
    y = layer.check_exact(x, ids, weights, round_products=True, **options)
    assert not y.cpu().equal(layer.expected(x, ids, weights)[0].to(out_dtype))


@targets("sm90")
def test_autograd_and_the_operator_round_products_alike(target):
    target.allow_unfenced_weights()
    layer, options = Layer(target.device), {"round_products": True, "out_dtype": F32}
    x, ids, weights = layer.inputs(2, 2)
    y = layer.check_exact(x, ids, weights, **options)
    assert not y.cpu().equal(layer.expected(x, ids, weights)[0].float())
    torch.compiler.reset()
    compiled = torch.compile(layer.__call__, fullgraph=True, backend="eager")
    assert compiled(x, ids, weights, **options).equal(y)
    learning = layer(x, ids, weights.requires_grad_(), **options)
    assert learning.equal(y)
    wanted = layer.expected(x, ids, weights, round_products=True)[0]
    assert torch.equal(*(torch.autograd.grad(t.sum(), weights)[0] for t in (learning, wanted)))


@pytest.mark.parametrize("gate", [pm.swiglu, pm.geglu, pm.clamped_swiglu])
@targets("sm90")
def test_gates(target, gate):
    layer = Layer(target.device, size=1 / 8)
    _, ids, weights = layer.inputs(3, 2)
    x = normal(3, layer.hidden, dtype=BF16)
    expected, sizes = layer.expected(x, ids, weights, gate)
    assert ((layer(x, ids, weights, gate).cpu() - expected).abs() <= 2**-7 * sizes).all()


@targets("sm90")
def test_an_epilogue_may_take_operands_and_keep_every_channel(target):
    def squared_relu(acc, gain, limit):
        return (acc.relu().clamp(max=limit).round() * gain).square()

    layer, device = Layer(target.device), target.device
    layer.down = Experts(layer.count, layer.hidden, 48)
    layer.weights = layer.weights[0], layer.down.pack(device)
    (x, ids, weights), gain = layer.inputs(3, 2), small_integers(48, dtype=F32)
    options = {"operands": (gain.to(device), 3.0), "down_bias": layer.down.bias.to(device)}
    y = layer(x, ids, weights, squared_relu, **options)
    expected, _ = layer.expected(x, ids, weights, lambda acc: squared_relu(acc, gain, 3.0))
    assert y.cpu().equal(expected.to(BF16))


@targets("sm90")
def test_results_are_added_before_they_are_rounded(target):
    layer = Layer(target.device, 2, dtype=torch.float16)
    layer.down.bias = torch.tensor([[1e5], [-1e5]]).expand(2, layer.hidden)
    x, ids = layer.inputs(1, 2)[0], torch.tensor([[0, 1]])
    y = layer.check_exact(x, ids, torch.ones(1, 2), down_bias=layer.down.bias.to(target.device))
    assert y.isfinite().all()


@pytest.mark.parametrize(
    ("lead", "top_k"), [((0,), 2), ((2, 0), 2), ((2,), 0), ((), 2), ((2, 1), 2)]
)
def test_leading_dimensions(target, lead, top_k):
    layer = Layer(target.device)
    inputs = layer.inputs(torch.Size(lead).numel(), top_k)
    y = layer(*(each.view(*lead, each.shape[1]) for each in inputs))
    assert y.cpu().equal(layer.expected(*inputs)[0].view(*lead, layer.hidden).to(BF16))


@targets("sm90")
def test_act_order(target):
    layer = Layer(target.device, 2, hidden=256, inner=16, ordered=True)
    layer.check_exact(*layer.inputs(2, 2))


def test_nan_stays_in_its_token(target):
    layer = Layer(target.device)
    x, ids, weights = layer.inputs(3, 2)
    clean = layer(x, ids, weights, pm.swiglu)
    x[1] = torch.nan
    y = layer(x, ids, weights, pm.swiglu)
    assert y[1].isnan().all()
    assert y[::2].equal(clean[::2])


def test_batch_invariance(target):
    layer = Layer(target.device, hidden=264, size=1 / 8)
    tokens = 9 if target.simulated else 700
    _, ids, weights = layer.inputs(tokens, 2)
    inputs = normal(tokens, layer.hidden, dtype=BF16), ids, weights
    options = {"epilogue": pm.swiglu, "batch_invariant": True, "out_dtype": F32}
    whole = layer(*inputs, **options)
    for count in (1, tokens // 3):
        assert layer(*(each[-count:] for each in inputs), **options).equal(whole[-count:])


@targets("sm90")
def test_one_compiled_graph_serves_every_token_count(target):
    target.allow_unfenced_weights()
    layer, graphs = Layer(target.device), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(layer.__call__, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 5):
        inputs = layer.inputs(tokens, 2)
        assert compiled(*inputs).cpu().equal(layer.expected(*inputs)[0].to(BF16))
    assert len(graphs) == 1


def test_export_keeps_the_token_count_open():
    layer = Layer("cpu", hidden=256, ordered=True)
    module, tokens = pm.MoE(*layer.weights), torch.export.Dim("tokens", min=2, max=99)
    many, few = ([each[None] for each in layer.inputs(count, 2)] for count in (5, 3))
    program = torch.export.export(module, tuple(many), dynamic_shapes=[{1: tokens}] * 3)
    assert program.module()(*few).equal(module(*few))


def test_meta_tensors_give_a_shape():
    layer = Layer("cpu")
    arguments = (each.to("meta") for each in (*layer.weights, *layer.inputs(3, 2)))
    gate_up, down, x, ids, weights = arguments
    assert pm.moe(x, gate_up, down, ids, weights).shape == (3, layer.hidden)


@kernel_targets("sm90")
def test_opcheck(kernel_target):
    kernel_target.allow_unfenced_weights()
    layer = Layer(kernel_target.device)
    inputs = [each.to(layer.device) for each in layer.inputs(2, 1)]
    matmuls = [part for w in layer.weights for part in (w._packed, w._cell.text, *[None] * 3)]
    graph = pm.epilogues.gates.gate_graph(pm.swiglu, 48, 0).text
    report = torch.library.opcheck(moe.operator, (*inputs, *matmuls, graph, [], BF16, False))
    assert set(report.values()) == {"SUCCESS"}


@targets("sm90")
def test_gradients(target):
    layer = Layer(target.device, size=1 / 8)
    _, ids, weights = layer.inputs(3, 2)
    ids[0, 0] = -1
    x, dy = normal(3, layer.hidden, dtype=BF16), normal(3, layer.hidden, dtype=F32, seed=4)
    ours, exact = ([each.clone().requires_grad_() for each in (x, weights)] for _ in range(2))
    layer(ours[0], ids, ours[1], pm.swiglu, out_dtype=F32).cpu().backward(dy)
    layer.expected(exact[0], ids, exact[1], pm.swiglu)[0].backward(dy.double())
    for got, wanted in zip(ours, exact, strict=True):
        torch.testing.assert_close(got.grad, wanted.grad, rtol=0, atol=wanted.grad.abs().max() / 50)


@pytest.mark.parametrize("tokens", [1, 300])
def test_one_captured_graph_serves_any_routing(cuda, tokens):
    layer = Layer(cuda, 16, hidden=1032, inner=520)
    live = [each.to(cuda) for each in layer.inputs(tokens, 4)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*live, out_dtype=F32)
    x, ids, weights = layer.inputs(tokens, 4, seed=5)
    for routing in (ids, ids % 2, ids - 8, torch.full_like(ids, -1), ids):
        for kept, new in zip(live, (x, routing, weights), strict=True):
            kept.copy_(new)
        graph.replay()
        assert y.cpu().equal(layer.expected(x, routing, weights)[0].float())


@pytest.mark.parametrize(("count", "tokens", "top_k"), [(512, 3000, 10), (8, 1500, 2), (60, 37, 4)])
def test_large_layers_are_right_and_repeat(cuda, count, tokens, top_k):
    layer = Layer(cuda, count, hidden=328, inner=2056 if count == 8 else 200)
    x, ids, weights = layer.inputs(tokens, top_k)
    layer.check_exact(x, ids.square() // count, weights, out_dtype=F32)
    inputs = normal(tokens, layer.hidden, dtype=BF16).to(cuda), ids.to(cuda), weights.to(cuda)
    first = layer(*inputs, pm.swiglu)
    assert all(layer(*inputs, pm.swiglu).equal(first) for _ in range(20))


def test_rows_times_width_may_pass_2_to_the_31(cuda):
    layer, tokens = Layer(cuda, 2, hidden=4104, inner=8), 2**16 + 1
    x, ids, weights = layer.inputs(3, 8)
    many = [each.to(cuda).repeat(tokens // 3 + 1, 1) for each in (x, ids, weights)]
    assert layer(*many)[-3:].cpu().equal(layer.expected(x, ids, weights)[0].to(BF16))


def test_bad_arguments_are_named():
    layer = Layer("cpu")
    (x, ids, weights), (gate_up, down) = layer.inputs(3, 2), layer.weights
    good = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": weights}
    for change, error, message in [
        ({"x": x[:, 1:]}, ValueError, r"x has shape \[3, 39\]"),
        ({"x": x.double()}, TypeError, "x.dtype is torch.float64"),
        ({"gate_up": gate_up[0]}, ValueError, r"gate_up has shape \[48, 40\]"),
        ({"down": down[:3]}, ValueError, "down has 3 experts; it must have 4"),
        ({"down": down[:, :, :16]}, ValueError, r"rows of shape \[24\].* must be \[16\]"),
        ({"expert_ids": ids[:2]}, ValueError, r"\[2, 2\]; it must be \[3, top_k\]"),
        ({"expert_ids": ids.short()}, TypeError, "expert_ids.dtype is torch.int16"),
        ({"expert_weights": weights.T}, ValueError, r"expert_weights has shape \[2, 3\]"),
        ({"expert_weights": ids}, TypeError, "expert_weights.dtype is torch.int64"),
        ({"down_bias": torch.zeros(40)}, ValueError, r"down_bias .* must be \[4, 40\]"),
        ({"epilogue": None}, TypeError, "epilogue is None"),
        ({"epilogue": lambda acc: (acc, acc)}, ValueError, "must return one tensor"),
        ({"epilogue": lambda acc: acc[:, ::2].half()}, TypeError, "epilogue returns float16"),
        ({"config": "mma tokens=8 channels=16"}, ValueError, "on a CPU it must be None"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant is 1"),
        ({"round_products": None}, TypeError, "round_products is None"),
    ]:
        with pytest.raises(error, match=message):
            pm.moe(**good | change)
