"""The kernels choose among the tokens that transformers' processors leave, and as often."""

from types import SimpleNamespace

import pytest
import torch
from transformers import generation as hf

from packmul.models.engine.choosing import KernelChooser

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
    chooser = KernelChooser(processors, SimpleNamespace(do_sample=samples), ids, logits)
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


def chances(processors, ids, logits):
    cold = [T(1e-3) if getattr(p, "temperature", 1) < 1e-3 else p for p in processors]
    return hf.LogitsProcessorList(cold)(ids, logits.double()).softmax(-1)[0]


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("vocabulary", [61, 3000, 50257, 262144])
def test_frequencies(cuda, name, vocabulary):
    (ids, logits), rows = peaked(vocabulary), 1000
    wanted = chances(PROCESSORS[name], ids, logits)
    inputs = ids.repeat(rows, 1).to(cuda), logits.to(cuda).repeat(rows, 1)
    processors = [
        hf.MinLengthLogitsProcessor(9, [0], cuda) if type(p) is hf.MinLengthLogitsProcessor else p
        for p in PROCESSORS[name]
    ]
    tokens = torch.cat([draw(processors, *inputs, seed=seed) for seed in range(8)])
    found = tokens.bincount(minlength=vocabulary) / len(tokens)
    assert not found[wanted == 0].any()
    assert (found - wanted).abs().max() < 0.025  # 4.5 standard deviations at the most
    assert draw(processors, *inputs).equal(tokens[:rows])


def noise(seed, column, row, count):
    """Follows the definitions of SplitMix64 and of the Gumbel distribution."""

    def bits(seed, index):
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    own = bits(bits(seed, column), row)
    uniform = torch.tensor([bits(own, i) / 2**64 for i in range(count)], dtype=torch.float64)
    return -(-(-uniform).log1p()).log()


def assert_draws(processors, ids, logits, device, rows):
    wanted = chances(processors, ids, logits).log()
    torch.manual_seed(0)
    seed = int(torch.randint(2**63 - 1, (1,), device=device))
    best = [(wanted + noise(seed, ids.shape[1], row, len(wanted))).argmax() for row in range(rows)]
    inputs = ids.repeat(rows, 1).to(device), logits.repeat(rows, 1).to(device)
    assert draw(processors, *inputs).tolist() == best


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_winner_is_the_best_with_noise(simulate, name):
    assert_draws(PROCESSORS[name], *peaked(3000), simulate("sm_90").device, rows=3)


def test_a_large_and_flat_vocabulary(kernel_target):
    logits = torch.randn(1, 9001, generator=torch.Generator().manual_seed(0))
    assert_draws([K(30), P(0.5)], torch.tensor([[1]]), logits, kernel_target.device, rows=1)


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
    chooser = KernelChooser([penalty], SimpleNamespace(do_sample=False), ids, logits)
    assert [int(chooser(ids, logits, ids.new_empty(1))) for _ in range(4)] == [0, 2, 3, 0]
