"""The static-cache decoder gives the tokens that transformers' own forward pass prefers."""

from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.models.engine import decoding, stepping
from packmul.models.engine.decoding import Decoder
from tests.models import tiny
from tests.models.families import with_trait

PROMPTS = torch.randint(64, (2, 7), generator=torch.Generator().manual_seed(0))


def build(family="Llama", **settings):
    model = tiny.family(family, num_hidden_layers=2, initializer_range=0.3, **settings)
    model.set_attn_implementation("eager")  # which every family's rules are written for
    return pm.quantize_model(model, "int8")


@torch.no_grad()
def assert_greedy(model, ids, decoder, count=6, slack=1e-4):
    """Each token is the best after those before it, or within `slack` of the best."""
    new = torch.tensor(list(decoder.generate(ids, count))).T
    assert new.shape == (len(ids), count)
    whole = torch.cat([ids, new], 1)
    logits = model(whole.to(model.device)).logits[:, -count - 1 : -1].float().cpu()
    regrets = logits.amax(-1) - logits.gather(-1, new[..., None])[..., 0]
    assert regrets.max() <= slack * logits.std()
    return whole


@pytest.mark.parametrize("family", with_trait("decodes"))
def test_each_family(family):
    sliding = family in ("Mistral", "Ministral", "Mixtral", "Gemma2", "Gemma3", "GptOss")
    settings = {"sliding_window": 4} if sliding else {}
    if family == "Gemma2":
        settings |= {"attn_logit_softcapping": 1.0, "tie_word_embeddings": False}
    model = build(family, **settings)
    assert decoding.can_decode(model)
    before = tiny.logits(model)
    assert_greedy(model, PROMPTS, Decoder(model, batch=2), count=12)
    assert tiny.logits(model).equal(before)


@pytest.mark.parametrize("family", with_trait("window_in_mask"))
def test_a_window_that_only_the_mask_knows_is_left_to_transformers(family):
    types = ["full_attention", "sliding_attention"]
    assert not decoding.can_decode(build(family, sliding_window=4, layer_types=types))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_repetition_penalty_applies(device):
    model = build() if device == "cpu" else build().to(device, torch.float16)
    plain = model.generate(PROMPTS.to(device), max_new_tokens=12, do_sample=False).tolist()
    model.generation_config.repetition_penalty = 3.0
    decoder = Decoder(model, batch=2)
    for ids in (PROMPTS, PROMPTS[:, :4]):  # the second is cached, and has seen fewer tokens
        wanted = model.generate(ids.to(device), max_new_tokens=12, do_sample=False)
        assert wanted.tolist() != plain
        assert list(decoder.generate(ids, 12)) == wanted[:, -12:].T.tolist()
    assert decoder.uses_graph == (device == "cuda")


def test_other_rules_of_generation_are_left_to_transformers():
    model = build()
    model.generation_config.suppress_tokens = [5]
    assert not decoding.can_decode(model)


def test_a_cached_beginning_is_not_computed_again():
    model = build()
    decoder, seen = Decoder(model), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    whole = assert_greedy(model, PROMPTS[:1], decoder)
    changed = whole.clone()
    changed[0, 3] ^= 1
    for ids, new in ((torch.cat([whole, PROMPTS[1:]], 1), 8), (whole, 1), (changed, 10)):
        seen.clear()
        assert_greedy(model, ids, decoder)
        assert seen[0] == new


def test_stopping_early_and_growing():
    model = build()
    with mock.patch.object(decoding, "_LEAST_CAPACITY", 4):
        decoder = Decoder(model)
        first = next(decoder.generate(PROMPTS[:1, :2], 5))
        whole = assert_greedy(model, torch.tensor([[*PROMPTS[0, :2], *first, 9]]), decoder, count=4)
        assert_greedy(model, whole, decoder, count=20)


def test_layers_share_their_compiled_code():
    model, graphs = build(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    compile = torch.compile
    with (
        mock.patch.object(stepping, "_compiled", stepping._compiled.__wrapped__),
        mock.patch.object(
            torch, "compile", lambda f, **k: compile(f, backend=backend, fullgraph=True)
        ),
    ):
        assert_greedy(model, PROMPTS, Decoder(model, batch=2, compile=True))
    assert len(graphs) == 2 * 3  # prompt and step, of a layer, the rotary embedding and the norm


@pytest.mark.parametrize(
    ("family", "settings", "compile"),
    [
        ("Llama", {}, False),
        ("Llama", {}, True),
        ("Mistral", {"sliding_window": 4}, False),
        ("Qwen2", {"num_key_value_heads": 4}, False),
        ("Qwen3Moe", {}, False),
        ("GptOss", {"sliding_window": 4}, False),
    ],
    ids=str,
)
def test_from_a_graph(cuda, family, settings, compile):
    model = build(family, **settings).to(cuda, torch.float16)
    decoder = Decoder(model, batch=2, compile=compile)
    whole = assert_greedy(model, PROMPTS, decoder, count=12, slack=0.05)
    assert decoder.uses_graph
    assert_greedy(model, torch.cat([whole, PROMPTS], 1), decoder, count=12, slack=0.05)


def test_a_step_that_waits_for_the_device_runs_without_a_graph(cuda):
    model = build().to(cuda, torch.float16)
    model.lm_head.register_forward_hook(lambda _, x, y: y + 0 * y.max().item())
    assert_greedy(model, PROMPTS, decoder := Decoder(model, batch=2), slack=0.05)
    assert not decoder.uses_graph
