"""What is traced, when it is traced again, and what is refused. All of it is the same on a CPU."""

import dataclasses
import enum
import functools
import math
import subprocess
import sys
import types

import pytest
import torch
from torch.nn import functional

import packmul as pm
from packmul.epilogues.graph import constant_value, parse
from packmul.epilogues.matching import find_graph
from packmul.epilogues.views import TOKENS
from packmul.hardware import NAMED
from packmul.kernels.epilogue.binding import totals_kernel
from tests.epilogues.checking import Problem, eighths, fused_types
from tests.epilogues.programs import random_program

N = 256
GAIN = 2.0
CAPTURED = torch.ones(N)


@pytest.fixture(scope="module")
def problem():
    return Problem(torch.device("cpu"), 4, N)


def graph_of(function, *shapes):
    return find_graph(function, N, shapes, (torch.float32,) * len(shapes))


def constants(function):
    return [constant_value(node) for node in graph_of(function).nodes if node.op == "constant"]


def by_global(acc):
    return acc * GAIN


@dataclasses.dataclass
class Settings:
    gain: float = 2.0

    @property
    def same_gain(self):
        return self.gain

    def __call__(self, acc):
        return acc * self.same_gain


@pytest.mark.parametrize(
    "kind",
    [
        *("global", "helper", "closure", "nested", "attribute", "module attribute", "dict"),
        *("list", "default", "partial", "callable", "torch module"),
    ],
)
def test_a_changed_value_is_seen(monkeypatch, kind):
    gain, settings, table, items = 2.0, Settings(), {}, [2.0]
    module, layer = types.ModuleType("module"), torch.nn.LeakyReLU()
    function = {
        "global": by_global,
        "helper": lambda acc: by_global(acc).neg(),
        "closure": lambda acc: acc * gain,
        "nested": lambda acc: [each * gain for each in [acc]],
        "attribute": lambda acc: acc * settings.gain,
        "module attribute": lambda acc: acc * module.gain,
        "dict": lambda acc: acc * table.get("gain"),
        "list": lambda acc: acc * math.fsum(items),
        "default": lambda acc, items=items: acc * items[0],
        "partial": functools.partial(torch.mul, other=2.0),
        "callable": settings,
        "torch module": layer,
    }[kind]
    for gain in (2.0, 3.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        settings.gain = module.gain = table["gain"] = items[0] = layer.negative_slope = gain
        getattr(function, "keywords", {})["other"] = gain
        assert constants(function)[-1] == gain
        assert graph_of(function) is graph_of(function)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.inner = 2.0, torch.nn.Identity()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def __getitem__(self, index):
        return self.gain

    def forward(self, acc):
        return acc

    def read_gain(self):
        return self.gain

    def through_a_helper(self, acc):
        return times_gain(self, acc)


class Level(enum.Enum):
    HIGH = 1


def times_gain(holder, acc):
    return acc.float() * holder.gain


def hooked(block):
    block.register_forward_hook(lambda module, inputs, output: output * module.gain)
    return block


def closure():
    value = 1
    return lambda: value


WAYS = {
    "partial": lambda block: functools.partial(times_gain, block),
    "default": lambda block: lambda acc, own=block: acc * own.gain,
    "list": lambda block: (lambda items: lambda acc: acc * items[0].gain)([block]),
    "dict": lambda block: (lambda items: lambda acc: acc * items["a"].gain)({"a": block}),
    "helper": lambda block: lambda acc: times_gain(block, acc),
    "either": lambda block: lambda acc, none=None: acc * (block or none).gain,
    "self": lambda block: block.through_a_helper,
    "method": lambda block: lambda acc, own=block: acc * own.read_gain(),
    "operator": lambda block: lambda acc: acc * block[0],
    "submodule": lambda block: lambda acc, own=block: acc * own.inner.gain,
    "hook": hooked,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_attribute_is_seen_however_its_module_is_reached(way):
    blocks = Block(), Block()
    functions = [WAYS[way](block) for block in blocks]
    for gains in ((2.0, 3.0), (5.0, 2.0)):
        for block, gain in zip(blocks, gains, strict=True):
            block.gain = block.inner.gain = gain
        assert [constants(function) for function in functions] == [[gain] for gain in gains]
    assert graph_of(functions[0]) is graph_of(functions[0])


@pytest.mark.parametrize("holder", [Settings(), closure(), functools.partial(abs), Level.HIGH])
def test_an_attribute_of_any_other_object_is_seen(holder):
    for holder.gain in (2.0, 3.0):
        assert constants(functools.partial(times_gain, holder)) == [holder.gain]


def test_a_hook_of_all_modules_is_seen():
    layer = torch.nn.LeakyReLU(0.5)
    before = constants(layer)
    with torch.nn.modules.module.register_module_forward_hook(lambda _, x, y: y * 3):
        assert constants(layer) == [*before, 3.0]


@pytest.mark.parametrize(
    "number",
    [lambda m: 1 / m, lambda m: (m - 1) / 2, lambda m: m**-0.5, lambda m: 0.5 * m * m + 3],
)
def test_arithmetic_on_the_token_count(simulate, number):
    Problem(simulate("sm_80").device, 3, 32).check(lambda acc: acc * number(acc.shape[0]))


def test_the_sign_of_a_zero_is_seen():
    signs = [math.copysign(1, *constants(lambda acc, z=zero: acc * z)) for zero in (0.0, -0.0)]
    assert signs == [1, -1]


def test_a_changed_value_reaches_the_kernel(simulate):
    gain = 2.0
    problem = Problem(simulate("sm_80").device, 2, 32)

    def function(acc):
        return acc * gain

    problem.check(function, tolerance=0)
    gain = 3.0
    problem.check(function, tolerance=0)


def test_state_that_cannot_be_watched_is_traced_every_time():
    settings = Settings()
    for settings.gain in (2.0, 3.0):
        with pytest.warns(UserWarning, match="traced on every call"):
            assert constants(lambda acc: acc * vars(settings)["gain"]) == [settings.gain]


def test_a_new_lambda_with_the_same_meaning_is_not_traced_again():
    assert len({id(graph_of(lambda acc, gain=1.5: functional.gelu(acc) * gain)) for _ in "ab"}) == 1


@pytest.mark.parametrize("gate", [pm.swiglu, pm.geglu, pm.clamped_swiglu])
def test_a_gate_has_the_graph_that_tracing_gives(gate):
    def formula(graph):
        def spell(i):
            op, inputs, numbers, _ = graph.nodes[i]
            return op, numbers, *map(spell, inputs)

        return [(spell(output.node), output[1:]) for output in graph.outputs]

    assert formula(graph_of(gate)) == formula(graph_of(lambda acc: gate(acc)))


def test_a_gate_does_not_even_import_the_tracer():
    script = (
        "import sys, torch, packmul as pm;"
        "pm.linear(torch.ones(1, 32), pm.quantize(torch.ones(2, 32), 'int8'), epilogue=pm.swiglu);"
        "print('packmul.epilogues.tracing' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_shared_subexpression_is_evaluated_once():
    graph = graph_of(lambda acc, r: ((acc + r).exp(), (acc + r).exp().sum(-1)), (TOKENS, N))
    assert [node.op for node in graph.nodes] == ["acc", "load", "add", "exp", "sum"]


@pytest.mark.parametrize("seed", range(12, 20))
def test_a_graph_survives_as_text(seed):
    m, n, function, operands = random_program(seed, "cpu", 20, 70)
    problem = Problem(torch.device("cpu"), m, n)
    graph = fused_types(problem.x, problem.w, None, function, operands).epilogue.formula.graph
    assert parse(graph.text) == graph
    problem.check(function, operands)


def test_no_name_of_the_user_reaches_the_source(problem):
    def zebra(zebra_acc, zebra_gain):
        zebra_sum = (zebra_acc * zebra_gain).sum(-1)
        return zebra_sum

    epilogue = fused_types(problem.x, problem.w, None, zebra, [1.0]).epilogue
    sources = [epilogue.source(), totals_kernel(NAMED["sm_90"], epilogue.formula).source]
    assert "zebra" not in "".join(sources)
    assert "sum(v2) over channels" in epilogue.describe()


def branches_on_data(acc):
    return acc if acc.sum() > 0 else -acc


def branches_on_tokens(acc):
    return acc if acc.shape[0] > 16 else -acc


def writes_through_a_view(acc):
    return acc[:, ::2].mul_(2), acc.exp()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc: acc.cumsum(-1), "`cumsum`.*not among the operations"),
        (lambda acc: acc.softmax(-1), "`softmax`"),
        (lambda acc: acc.max(-1).values, "`max`.*use amax"),
        (lambda acc: acc.double(), "`double`.*gives torch.float64"),
        (lambda acc: acc.to(torch.int8) + 1, "`add`.*integers"),
        (branches_on_data, "`bool`.*torch.where"),
        (lambda acc: acc * acc.max().item(), "`item`"),
        (lambda acc: acc[acc > 0], "`getitem`.*depends on the data"),
        (branches_on_tokens, "token count"),
        (lambda acc: acc / len(acc), "token count"),
        (lambda acc: acc * torch.tensor(acc.shape[0]), "`tensor`.*serves every M"),
        (lambda acc: acc.half().view(torch.bfloat16), "`view`.*reinterprets bits"),
        (lambda acc: torch.neg(acc, out=acc), "`neg`.*has out"),
        (lambda acc: acc * CAPTURED, "`mul`.*captured tensor of shape"),
        (lambda acc: acc / acc.sum(-1, keepdim=True), "`div`.*feeds sum over all channels"),
        (lambda acc: acc / acc.amax(-1, keepdim=True), "`div`.*feeds amax over all channels"),
        (lambda acc: acc - acc.mean(0), "`sub`.*feeds sum over all tokens"),
        (lambda acc: acc.sum(0) * acc.sum(1)[:, None], "`mul`.*feeds sum"),
        (lambda acc: acc.view(-1, 128, 2).sum(1), "`sum`.*part of the channels"),
        (lambda acc: acc.view(-1, 128, 2).amax(1), "`amax`.*adjacent"),
        (lambda acc: acc.sum(-1).amax(), "`amax`.*reduces a reduction"),
        (lambda acc: acc.chunk(2, -1)[0], "`chunk`.*interleave"),
        (lambda acc: acc[:2], "`getitem`.*only slices"),
        (lambda acc: acc[:, :, None] * acc[:, None, :], "`mul`.*distant channels"),
        (lambda acc: acc.view(256, -1), "`view`.*cuts across rows"),
        (lambda acc: torch.ones_like(acc), "output 0.*does not depend on acc"),
        (writes_through_a_view, "`exp`.*wrote to a view"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(problem, function, message):
    with pytest.raises(NotImplementedError, match=message) as error:
        problem.run(function)
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    assert f"{__file__}:{line}" in str(error.value)


def test_an_epilogue_that_is_too_long(problem):
    with pytest.raises(NotImplementedError, match="at most 256 operations"):
        problem.run(lambda acc: functools.reduce(torch.add, range(10**9), acc))


def test_an_operand_is_not_written_to(problem):
    with pytest.raises(NotImplementedError, match="writes to an operand"):
        problem.run(lambda acc, r: r.add_(acc), [torch.zeros(4, N)])


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        ("relu", {}, TypeError, "epilogue is 'relu'"),
        (None, {"operands": (1.0,)}, TypeError, "epilogue is None"),
        (torch.add, {"operands": CAPTURED}, TypeError, "operands is a Tensor"),
        (torch.add, {"operands": ["1"]}, TypeError, r"operands\[0\] is a str"),
        (torch.add, {"operands": [CAPTURED.long()]}, TypeError, "dtype is torch.int64"),
        (torch.add, {"operands": [CAPTURED.to("meta")]}, ValueError, "is on meta"),
        (torch.add, {"operands": [CAPTURED.to_sparse()]}, TypeError, "sparse"),
        (torch.add, {"operands": [CAPTURED[:7]]}, ValueError, r"`add`.*\(256\).*\(7\)"),
        (torch.add, {"operands": [torch.ones(5, N)]}, ValueError, r"`add`.*\(M\).*\(5\)"),
        (torch.add, {"operands": [1] * 33}, ValueError, "the limit is 32"),
        (pm.swiglu, {"operands": [1]}, TypeError, "swiglu takes none"),
        (lambda acc: None, {}, TypeError, "returns a NoneType"),
        (lambda acc: [acc] * 33, {}, NotImplementedError, "33 outputs"),
        (lambda acc: acc.sum(0), {"batch_invariant": True}, ValueError, "that token alone"),
        (lambda acc: (acc, acc), {"out": torch.ones(4, N)}, ValueError, "has 2 outputs"),
        (pm.swiglu, {"out": torch.ones(4, N)}, ValueError, r"must be \[4, 128\]"),
        (torch.relu, {"out": torch.ones(4, N)}, TypeError, "gives torch.bfloat16"),
    ],
)
@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("sim-sm80", marks=pytest.mark.sim)], indirect=True
)
def test_bad_arguments(target, function, options, error, message):
    problem = Problem(target.device, 4, N)
    with pytest.raises(error, match=message):
        pm.linear(problem.x, problem.w, epilogue=function, **options)
    assert target.gpu is None or not target.gpu.launches


def test_a_gate_needs_pairs():
    with pytest.raises(ValueError, match="N must be even"):
        Problem(torch.device("cpu"), 1, 3).run(pm.swiglu)


def test_tracing_ignores_the_callers_modes(problem):
    residual = eighths(4, N, device="cpu")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("cpu"):
        problem.check(lambda acc, r: (acc + r).exp().sum(-1), [residual])
