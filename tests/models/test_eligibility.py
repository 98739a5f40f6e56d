"""What a program has done to a model takes effect, if need be in transformers' own loop."""

import functools

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from packmul.models.engine.decoding import Decoder
from packmul.models.engine.snapshot import Snapshot
from tests.models import tiny
from tests.models.test_generate import assert_same


def build(family="Llama", **settings):
    return tiny.family(family, num_hidden_layers=2, initializer_range=0.3, **settings)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **options):
        return self.inner(*arguments, **options)


@pytest.mark.parametrize("path", ["layers.1", "layers.0.self_attn", "rotary_emb"])
def test_a_wrapped_part(path):
    model = build()
    model.model.set_submodule(path, Wrapper(model.model.get_submodule(path)).eval())
    assert_same(model, False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaAttention, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama.LlamaForCausalLM, "prepare_inputs_for_generation"),
        (modeling_llama, "rotate_half"),
        (modeling_llama, "create_causal_mask"),
        (ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
        (None, "forward"),
    ],
)
def test_code_that_is_replaced_after_a_call(monkeypatch, owner, name):
    model, decoder = build(), Decoder()
    assert decoder.refresh(model)
    owner = owner or model.model.layers[1]
    is_table = isinstance(owner, dict)
    theirs = owner[name] if is_table else getattr(owner, name)
    mine = functools.wraps(theirs)(lambda *arguments, **options: theirs(*arguments, **options))
    (monkeypatch.setitem if is_table else monkeypatch.setattr)(owner, name, mine)
    assert not decoder.refresh(model)
    assert_same(model, False, max_new_tokens=2)


def test_windows_that_only_the_config_has():
    """transformers' cache heeds the first, although Llama's attention does not."""
    assert_same(build(sliding_window=4), False)
    model, decoder = build("Gemma3", sliding_window=4), Decoder()
    assert decoder.refresh(model)
    model.config.layer_types[1] = "full_attention"
    assert not decoder.refresh(model)
    model = build("Ministral", sliding_window=16)
    model.config.sliding_window = 4
    assert_same(model, False)


def test_attention_that_is_not_causal():
    model = build()
    model.model.layers[0].self_attn.is_causal = False
    assert_same(model, False)


def test_a_layer_that_was_taken_out():
    model = build()
    del model.model.layers[1]
    assert_same(model)


def test_new_frequencies_outdate_a_graph():
    before = Snapshot(model := build())
    assert Snapshot(model) == before
    model.model.rotary_emb.inv_freq.data.mul_(2)
    assert Snapshot(model) != before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_new_gains_outdate_a_graph_in_float16(dtype):
    """There the fused step scales them by their size, and larger ones would overflow."""
    before = Snapshot(model := build().to(dtype))
    assert Snapshot(model) == before
    model.model.norm.weight.data *= 100  # as some optimizers write, and autograd does not see
    assert (Snapshot(model) == before) == (dtype == torch.bfloat16)


def test_a_model_that_was_trained_with_gradient_checkpointing():
    (model := build()).gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert_same(model)


def test_doras_cache_is_left_to_transformers():
    """A graph would keep the addresses of what it holds, and PEFT frees that without a trace."""
    peft, model = pytest.importorskip("peft"), build()
    settings = peft.LoraConfig(target_modules=["v_proj"], use_dora=True, init_lora_weights=False)
    model = peft.get_peft_model(model, settings).eval()
    with pytest.importorskip("peft.helpers").DoraCaching():
        cached = assert_same(model, is_ours=False)
    assert assert_same(model).equal(cached)
