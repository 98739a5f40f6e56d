"""A stepper gives the logits of the model's own forward pass."""

import pytest
import torch

import packmul as pm
from packmul.models.engine import attention
from packmul.models.engine.stepping import Stepper
from tests.models import tiny

IDS = torch.randint(64, (3, 12), generator=torch.Generator().manual_seed(0))


def build(family="Llama", **settings):
    model = tiny.family(family, num_hidden_layers=2, initializer_range=0.3, **settings)
    model.set_attn_implementation("eager")  # which every family's rules are written for
    return pm.quantize_model(model, "int8")


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
@pytest.mark.parametrize("queries", [3, 1024])
@torch.no_grad()
def test_left_padding(monkeypatch, family, queries):
    monkeypatch.setattr(attention, "_MOST_QUERIES", queries)
    model, padding = build(family, sliding_window=6), [0, 5, 2]
    stepper = Stepper(model, 3, 12)
    stepper.prefill(IDS[:, :4], 0, torch.tensor(padding))
    found = [stepper.prefill(IDS[:, 3:7], 3, torch.tensor(padding))]
    found += [stepper.step(tokens) for tokens in IDS.T[7:]]
    for row, start in enumerate(padding):
        wanted = model(IDS[row : row + 1, start:]).logits[0, -6:]
        torch.testing.assert_close(torch.stack(found)[:, row], wanted, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_long_padded_prompt(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_QUERIES", 34)
    model, ids = build(), IDS.view(1, -1).expand(2, -1)
    logits = Stepper(model, 2, 36).prefill(ids, 0, torch.tensor([0, 3]))
    wanted = torch.cat([model(ids[:1, start:]).logits[:, -1] for start in (0, 3)])
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@torch.no_grad()
def test_scores_are_capped_if_the_models_own_backend_does_that(backend):
    model = build("Gemma2", attn_logit_softcapping=0.5)
    model.config._attn_implementation = backend  # only older releases let Gemma 2 choose sdpa
    logits = Stepper(model, 3, 12).prefill(IDS)
    wanted = build("Gemma2", attn_logit_softcapping=0.5 if backend == "eager" else None)
    torch.testing.assert_close(logits, wanted(IDS).logits[:, -1], atol=1e-3, rtol=0)
