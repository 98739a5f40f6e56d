"""Error bars, the cost of each weight, and how bits are spent."""

import itertools

import pytest
import torch

import packmul as pm
from packmul.models.quality import budget, scoring, sensitivity
from tests.models import tiny

BATCHES = torch.randint(len(tiny.WORDS), (4, 8, 32), generator=torch.Generator().manual_seed(0))


def test_error_bars_allow_for_correlated_neighbours():
    """Each number stands for 16 tokens, so the mean of 8,192 is that of only 512."""
    numbers = torch.randn(100, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    errors = [scoring.Estimate.of(row.repeat_interleave(16)).error for row in numbers]
    assert sum(errors) / len(errors) == pytest.approx(512**-0.5, rel=0.05)


def test_logits_that_are_no_numbers_are_refused():
    model = tiny.build()
    model.model.norm.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match="the logits of the model hold NaN or Inf"):
        scoring.score(model, None, BATCHES)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"format": "int5"}),
        ("gpt2", {"format": "int5", "head": "int5"}),
        ("mixtral", {"format": {"layers.1.mlp.experts": "int5"}}),
        ("gpt_oss", {"format": {"layers.1.mlp.experts": "int5"}}),
    ],
)
def test_the_costs_add_up_to_the_measured_divergence(architecture, options):
    dense, model = (tiny.build(architecture, torch.float32, initializer_range=0.1) for _ in "ab")
    pm.quantize_model(model, **options)
    before = [*dense.parameters()]
    costs = sensitivity.weight_costs(model, dense, BATCHES)
    measured = scoring.score(model, dense, BATCHES)[1]["kl_divergence"].value
    assert sum(costs.values()) == pytest.approx(measured, rel=0.25)
    assert all(a is b and b.grad is None for a, b in zip(before, dense.parameters(), strict=True))


def test_weights_that_were_rescaled_are_not_compared():
    model = pm.quantize_model(tiny.build(), "int4")
    model.model.layers[1].input_layernorm.weight.data[:8] *= 2
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\.weight differs"):
        sensitivity.weight_costs(model, tiny.build(), BATCHES)


def test_merged_layers_and_tied_ones_share_a_format():
    dense, probe = (tiny.build("mixtral", tie_word_embeddings=True) for _ in "ab")
    units = budget.find_units(pm.quantize_model(probe, "int4", head="int4"), dense, True)
    assert [[name.rpartition(".")[2] for name in unit.modules] for unit in units[:4]] == [
        ["embed_tokens", "lm_head"],
        ["q_proj", "k_proj", "v_proj"],
        ["o_proj"],
        ["experts"],
    ]
    assert (units[0].is_head, units[0].bits(4)) == (True, 64 * (64 * 4 + 16))


@pytest.mark.parametrize("bits", [2, 3.25, 4.5, 7.75, 9])
def test_no_other_choice_of_that_size_costs_less(bits):
    costs = {"a": 1.0, "b": 30.0, "c": 0.2, "d": 5.0}
    units = [budget.Unit((name,), 100, 0, False) for name in costs]

    def cost(widths):
        return sum(each / 4**width for each, width in zip(costs.values(), widths, strict=True))

    allowed = [w for w in itertools.product(range(2, 9), repeat=4) if sum(w) <= 4 * bits]
    assert tuple(budget.allocate(units, costs, range(2, 9), bits).values()) == min(
        allowed, key=cost
    )


def test_layers_that_text_does_not_reach_get_the_mean():
    units = [budget.Unit((name,), 100, 25, False) for name in ("text", "image")]
    chosen = budget.allocate(units, {"text": 1.0, "image": 0.0}, range(2, 9), 4.75)
    assert [*chosen.values()] == [5, 4]
