"""An operand means the same when one of its sizes happens to be the token count."""

import pytest
import torch

import packmul as pm
from packmul.models.sites import resized_operands
from tests.epilogues.checking import Problem, assert_same, eighths

N = 32


def unpacked(acc, table):
    scale, shift = table
    return acc * scale + shift


def unbound(acc, table):
    scale, shift = table.unbind(1)
    return acc * scale + shift


def halved(acc, flat):
    scale, shift = flat.chunk(2)
    return acc * scale + shift


def modulated(acc, *operands):
    for table, residual in zip(operands[::2], operands[1::2], strict=True):
        acc = acc + table[1] - residual
    return acc


def heads_first(acc, gain):
    return (acc.view(-1, 4, 8).transpose(0, 1) * gain).transpose(0, 1).flatten(1)


# The function, x's leading sizes, and the shapes of the operands.
CASES = {
    "unpacked": (unpacked, (2,), [(2, N)]),
    "unpacked in a batch": (unpacked, (3, 2), [(2, N)]),
    "unbound in a batch": (unbound, (3, 2), [(1, 2, N)]),
    "indexed": (lambda acc, t: acc * t[0] + t[-1], (3,), [(3, N)]),
    "one row": (lambda acc, t: acc * t[0], (1,), [(1, N)]),
    "numbers": (lambda acc, t: acc * t[0] + t[1], (2,), [(2,)]),
    "columns": (lambda acc, t: acc * t[:, 1], (2,), [(N, 2)]),
    "summed": (lambda acc, t: acc + sum(t), (3,), [(3, N)]),
    "counted": (lambda acc, t: acc + sum(range(len(t))), (3,), [(3, N)]),
    "split": (lambda acc, t: acc * t.split(1)[1], (2,), [(2, N)]),
    "flat": (halved, (2,), [(2 * N,)]),
    "viewed": (lambda acc, t: unpacked(acc, t.view(2, N)), (2,), [(2 * N,)]),
    "many, among residuals": (modulated, (2,), [(2, N)] * 12),
    "as many sequences as heads": (heads_first, (4, 1), [(4, 1, 8)]),
    "as many positions as channels": (lambda acc, t: (acc.T * t.T).T, (1, N), [(1, N)]),
    "its size alone": (lambda acc, t: acc * t.shape[0], (3, 2), [(2, N)]),
}


def call(device, function, lead, shapes):
    """Returns a function that makes the call, and what torch gives."""
    problem = Problem(device, torch.Size(lead).numel(), N)
    operands = [eighths(*shape, device=device, seed=i) for i, shape in enumerate(shapes)]
    x, options = problem.x.view(*lead, -1), {"operands": operands, "out_dtype": torch.float32}
    (expected,) = problem.expected(function, operands)
    return (
        lambda: pm.linear(x, problem.w, problem.bias, epilogue=function, **options),
        expected.reshape(*lead, N),
    )


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_torchs(case):
    run, expected = call(torch.device("cpu"), *CASES[case])
    assert_same(run(), expected)


@pytest.mark.parametrize("case", ["unpacked", "as many sequences as heads"])
def test_in_a_kernel_and_compiled(simulate, case):
    torch.compiler.reset()
    run, expected = call(simulate("sm_80").device, *CASES[case])
    assert_same(run(), expected)
    assert_same(torch.compile(run, fullgraph=True, backend="eager")(), expected)


@pytest.mark.parametrize("case", ["as many sequences as heads", "its size alone"])
def test_with_symbolic_sizes(case):
    torch.compiler.reset()
    run, expected = call(torch.device("cpu"), *CASES[case])
    assert_same(torch.compile(run, fullgraph=True, dynamic=True, backend="eager")(), expected)


def test_a_symbolic_operand_stays_tied_to_the_tokens():
    def run(x, table):
        return pm.linear(x, w, epilogue=torch.add, operands=[table])

    torch.compiler.reset()
    w, compiled = Problem(torch.device("cpu"), 1, N).w, torch.compile(run, backend="eager")
    x, table = (eighths(5, size, device="cpu") for size in (w.shape[1], N))
    torch._dynamo.maybe_mark_dynamic(x, 0)
    torch._dynamo.maybe_mark_dynamic(table, 0)
    assert_same(compiled(x, table), run(x, table))
    with pytest.raises(ValueError, match="`add`"):
        compiled(x[:3], table)


def test_an_exported_program_serves_every_batch_and_length():
    class Block(torch.nn.Module):
        def forward(self, x, residual):
            return pm.linear(x, self.layer.weight, epilogue=torch.add, operands=[residual])

    def inputs(*lead):
        return tuple(eighths(*lead, size, device="cpu") for size in (block.layer.in_features, N))

    block = Block()
    block.layer = pm.Linear(Problem(torch.device("cpu"), 1, N).w)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(block, inputs(2, 3), dynamic_shapes=[sizes, sizes]).module()
    for lead in [(2, 2), (2, N // 2), (5, 7)]:
        assert_same(program(*inputs(*lead)), block(*inputs(*lead)))


@pytest.mark.parametrize("m", [2, 3])
def test_the_error_is_about_the_true_cause(m):
    problem, table = Problem(torch.device("cpu"), m, N), torch.ones(2, N)
    with pytest.raises(NotImplementedError, match="`cumsum`"):
        problem.run(lambda acc, table: unpacked(acc, table).cumsum(-1), [table])
    with pytest.raises(ValueError, match="`add`"):
        problem.run(lambda acc, table, r: unpacked(acc, table) + r, [table, torch.ones(7)])


@pytest.mark.parametrize("loop", [list, lambda acc: acc.split(1), lambda acc: [0] * acc.shape[0]])
def test_a_loop_over_the_tokens_is_refused(loop):
    with pytest.raises(NotImplementedError, match="serves every M"):
        Problem(torch.device("cpu"), 2, N).run(lambda acc: acc + loop(acc)[0])


@pytest.mark.parametrize(
    ("lead", "batch_invariant"), [((3,), True), ((1,), False), ((1, 1), False)]
)
def test_squeeze_keeps_a_single_token(lead, batch_invariant):
    def maxima(acc):
        return acc.view(-1, 4, 8).amax(-1, keepdim=True).squeeze()

    problem = Problem(torch.device("cpu"), lead[0], N)
    x, options = problem.x.view(*lead, -1), {"batch_invariant": batch_invariant}
    y = pm.linear(x, problem.w, problem.bias, epilogue=maxima, **options)
    assert_same(y, maxima(problem.acc).view(*lead, 4))


def test_a_table_keeps_its_size_when_tuning_resizes_the_operands():
    w, operands = Problem(torch.device("cpu"), 1, N).w, [torch.ones(2, N), torch.ones(5, N)]
    resized = resized_operands(w, modulated, operands, 9, "cpu")
    assert [each.shape for each in resized] == [(2, N), (9, N)]
