"""A stepper gives the logits of the model's own forward pass."""

import pytest
import torch

import packmul as pm
from packmul.models.engine.stepping import Stepper, can_step
from tests.models import tiny

IDS = torch.randint(64, (3, 12), generator=torch.Generator().manual_seed(0))


def build(family="Llama", **settings):
    model = tiny.family(family, num_hidden_layers=2, initializer_range=0.3, **settings)
    model.set_attn_implementation("eager")  # which every family's rules are written for
    return pm.quantize_model(model, "int8")


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
@torch.no_grad()
def test_left_padding(family):
    model, padding = build(family, sliding_window=6), [0, 5, 2]
    stepper = Stepper(model, 3, 12)
    stepper.prefill(IDS[:, :4], 0, torch.tensor(padding))
    found = [stepper.prefill(IDS[:, 3:7], 3, torch.tensor(padding))]
    found += [stepper.step(tokens) for tokens in IDS.T[7:]]
    for row, start in enumerate(padding):
        wanted = model(IDS[row : row + 1, start:]).logits[0, -6:]
        torch.testing.assert_close(torch.stack(found)[:, row], wanted, atol=1e-3, rtol=0)


def test_a_replaced_forward_is_left_to_transformers():
    model = build()
    assert can_step(model)
    model.model.layers[1].forward = model.model.layers[1].forward
    assert not can_step(model)
