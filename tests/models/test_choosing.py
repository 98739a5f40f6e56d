"""The kernels choose the tokens that transformers' processors and torch would."""

import pytest
import torch
from transformers import generation as hf

from packmul.hardware import NAMED
from packmul.models.engine.choosing import Chooser, _ChoiceCall
from packmul.ops.prepared import describe, record

T, K, P, M = (
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
)
PROCESSORS = {
    "none": [],
    "k": [K(5)],
    "p": [T(0.7), P(0.6)],
    "all": [hf.RepetitionPenaltyLogitsProcessor(1.5), T(1.3), K(9), P(0.8), M(0.1)],
    "hot": [T(1e6), K(3)],
    "cold": [T(1e-40), K(2000), P(0.0)],
    "bans": [
        hf.MinLengthLogitsProcessor(9, [0, 10**6]),
        hf.SuppressTokensLogitsProcessor([1]),
        M(0.2),
    ],
    "others": [hf.NoRepeatNGramLogitsProcessor(1), P(0.9), K(4)],
}


def draw(processors, ids, logits, samples=True, seed=0):
    torch.manual_seed(seed)
    chooser = Chooser(processors, hf.GenerationConfig(do_sample=samples), ids, logits)
    fed = ids.new_empty(len(ids))
    tokens = chooser(ids, logits.clone(), fed)
    assert fed.where(tokens >= 0, -1).equal(tokens)
    assert 0 <= fed.min() <= fed.max() < logits.shape[1]
    return tokens.cpu()


def peaked(vocabulary):
    """Returns a prompt of likely tokens, and logits whose best are in chunks of their own."""
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    likely = torch.tensor([0, 1, *range(vocabulary - 1, 1, -(vocabulary // 10))])
    logits[likely] = torch.linspace(13, 10, len(likely))
    return likely[None, 2:4], logits[None]


def assert_draws(processors, ids, logits, device, rows):
    ids, logits = ids.repeat(rows, 1).to(device), logits.repeat(rows, 1).to(device)
    theirs = [T(1e-3) if getattr(p, "temperature", 1) < 1e-3 else p for p in processors]
    chances = hf.LogitsProcessorList(theirs)(ids, logits).softmax(-1)
    torch.manual_seed(0)
    wanted = torch.multinomial(chances, 1)[:, 0].cpu()
    assert draw(processors, ids, logits).equal(wanted)


@pytest.mark.parametrize("name", PROCESSORS)
def test_it_draws_what_transformers_draws(simulate, name):
    assert_draws(PROCESSORS[name], *peaked(1300), simulate("sm_90").device, rows=4)


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("vocabulary", [61, 3000, 50257, 262144])
def test_many_draws(cuda, name, vocabulary):
    processors = [
        hf.MinLengthLogitsProcessor(9, [0], cuda) if type(p) is hf.MinLengthLogitsProcessor else p
        for p in PROCESSORS[name]
    ]
    assert_draws(processors, *peaked(vocabulary), cuda, rows=100)


@pytest.mark.parametrize(
    "place",
    [pytest.param("sim", marks=pytest.mark.sim), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_a_large_and_flat_vocabulary(request, place):
    if place == "sim":
        request.getfixturevalue("simulate")("sm_80")
    size, device, rows = (9001, "cpu", 1) if place == "sim" else (128256, "cuda", 50)
    logits = torch.randn(1, size, generator=torch.Generator().manual_seed(0))
    for processors in ([K(30), P(0.5)], [P(0.3)]):
        assert_draws(processors, torch.tensor([[1]]), logits, device, rows)


def test_greedy_is_argmax(kernel_target):
    logits = torch.randn(4, 700, generator=torch.Generator().manual_seed(0)).bfloat16()[:, :600]
    logits[0, [599, 300, 301]], logits[1, 77], logits[2] = 9, torch.nan, -torch.inf
    ids = torch.zeros(4, 1, dtype=torch.long, device=kernel_target.device)
    assert draw([], ids, logits.to(ids.device), samples=False).equal(logits.argmax(-1))
    assert draw([K(1)], ids, logits.to(ids.device))[1:].tolist() == [-1, -1, logits[3].argmax()]


def test_the_penalty_follows_the_chosen_tokens(kernel_target):
    device, penalty = kernel_target.device, hf.RepetitionPenaltyLogitsProcessor(4.0, 1)
    ids, logits = (
        torch.tensor([[0, 1]], device=device),
        torch.tensor([[5.0, 4, 3, 2]], device=device),
    )
    chooser = Chooser([penalty], hf.GenerationConfig(do_sample=False), ids, logits)
    assert [int(chooser(ids, logits, ids.new_empty(1))) for _ in range(4)] == [0, 2, 3, 0]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_the_kernels_for_a_large_vocabulary_spill_no_registers(arch):
    inputs = torch.empty(1, 128256, dtype=torch.bfloat16), torch.empty(1, dtype=torch.long)
    recipe = record(_ChoiceCall(), NAMED[arch], None, describe((*inputs, None, None, *[1] * 5)))
    assert all(step.kernel.binary().is_clean for step in recipe.steps)
