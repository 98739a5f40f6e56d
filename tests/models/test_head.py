"""A packed head, and the embeddings that share its weight."""

import copy
import pickle

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import packmul as pm
from tests.checkpoints.gguf_models import export
from tests.models import tiny


def tied(family="Llama"):
    return tiny.family(family, tie_word_embeddings=True, initializer_range=0.2)


def assert_shared(model):
    weight = model.get_output_embeddings().weight
    assert isinstance(weight, pm.Weight)
    assert model.get_input_embeddings().weight is weight


def assert_right(model):
    wanted = tiny.logits(tiny.dequantized(model))
    torch.testing.assert_close(tiny.logits(model), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        tied,
        lambda: tied("Gemma3"),
        *(lambda a=a: tiny.build(a, torch.float32) for a in ("t5", "bert")),
    ],
    ids=["llama", "scaled", "t5", "bert"],
)
def test_a_tied_embedding_shares_the_packed_weight(build, tmp_path):
    wanted = pm.quantize((model := build()).get_input_embeddings().weight.detach(), "int8")
    assert_shared(pm.quantize_model(model, "int4", head="int8"))
    assert model.get_input_embeddings().weight.dequantize().equal(wanted.dequantize())
    assert (
        sum(p.shape == wanted.shape and p.nbytes == wanted.nbytes for p in model.parameters()) == 1
    )
    assert_right(model)
    pm.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for folder in tmp_path.iterdir():
        with safe_open(folder / "model.safetensors", "pt") as file:
            assert not [key for key in file.keys() if "lm_head" in key or "decoder.weight" in key]  # noqa: SIM118
        twins += [pm.load(folder, "cpu"), type(model).from_pretrained(folder)]
    for twin in twins:
        assert_shared(twin)
        assert tiny.logits(twin).equal(tiny.logits(model))


@pytest.mark.parametrize("is_tied", [True, False])
def test_every_way_in_gives_the_same_model(tmp_path, is_tied):
    (model := tiny.family("Llama", tie_word_embeddings=is_tied)).save_pretrained(tmp_path)
    wanted = tiny.logits(pm.quantize_model(model, "int4", head="nf4"))
    config = pm.PackmulConfig("int4", head="nf4")
    places = {"model.layers": "cpu", "": "disk"}
    for loaded in (
        pm.load(tmp_path, "cpu", format="int4", head="nf4"),
        pm.load(tmp_path, format="int4", head="nf4", device_map=places, offload_folder=tmp_path),
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config),
    ):
        assert isinstance(loaded.model.embed_tokens.weight, pm.Weight) == is_tied
        torch.testing.assert_close(loaded(tiny.IDS).logits, wanted, rtol=0, atol=1e-6)
    alone = pm.load(tmp_path, "cpu", head="nf4")
    assert [m for m in alone.modules() if isinstance(m, pm.Linear)] == [alone.lm_head]


def test_moves_and_states_keep_the_tie(target):
    model = pm.quantize_model(tied(), "int8", head="int8").to(target.device, torch.float16)
    assert_shared(model)
    other = tied()
    other.lm_head.weight.data.neg_()
    model.load_state_dict(pm.quantize_model(other, "int8", head="int8").state_dict())
    assert_shared(model)
    ids = tiny.IDS[:, :1]
    found = model.model.embed_tokens(ids.to(target.device)).cpu()
    assert found.equal(other.model.embed_tokens(ids).half())


def test_an_embedding_that_must_stay_dense_leaves_the_head_a_copy(tmp_path):
    model = pm.quantize_model(tied(), "int4", head="int8", skip="embed_tokens")
    model.tie_weights()
    assert isinstance(model.lm_head.weight, pm.Weight)
    assert type(model.model.embed_tokens) is torch.nn.Embedding
    pm.save(model, tmp_path)
    assert tiny.logits(pm.load(tmp_path, "cpu")).equal(tiny.logits(model))


def test_a_stored_embedding_stays_packed_unless_asked(tmp_path):
    export(tiny.build(dtype=torch.float32, tie_word_embeddings=True), tmp_path / "model.gguf")
    packed, dense, again = (
        pm.load(tmp_path, "cpu", dtype=torch.float32, head=head) for head in (None, "dense", "int4")
    )
    assert_shared(packed)
    assert_shared(again)
    assert "int4" in repr(again.model.embed_tokens)
    assert dense.lm_head.weight is dense.model.embed_tokens.weight
    assert dense.lm_head.weight.equal(packed.lm_head.weight.dequantize())


def test_a_head_that_is_stored_beside_a_packed_embedding_is_its_own(tmp_path):
    model = pm.quantize_model(tied(), "int8", head="int8")
    model.lm_head = torch.nn.Linear(64, 64, bias=False)
    pm.save(model, tmp_path)
    assert tiny.logits(pm.load(tmp_path, "cpu")).equal(tiny.logits(model))


def test_what_cannot_be_done_raises_and_changes_nothing():
    model = tied()
    for options, message in [
        ({"head": "int9"}, "head is 'int9'; it must be None, a Codebook, or one of int1"),
        ({"head": True}, "head is True"),
        ({"head": "int8", "skip": "lm_head"}, "skip keeps lm_head dense"),
    ]:
        with pytest.raises(ValueError, match=message):
            pm.quantize_model(model, "int4", **options)
    with pytest.raises(ValueError, match="LlamaModel has no language model's head"):
        pm.quantize_model(model.model, "int4", head="int8")
    model.lm_head.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"cannot quantize lm_head\.weight"):
        pm.quantize_model(model, "int4", head="int8")
    assert not any(isinstance(p, pm.Weight) for p in model.parameters())


@pytest.mark.parametrize(("family", "embedding"), [("bert", "word_embeddings"), ("t5", "shared")])
def test_a_head_that_left_one_of_several_ties_is_saved_and_loaded(family, embedding, tmp_path):
    def logits(model):
        more = {"decoder_input_ids": tiny.IDS} if family == "t5" else {}
        return model.eval()(tiny.IDS, **more).logits

    model = tiny.build(family, torch.float32)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    wanted = logits(pm.quantize_model(model, "int8", head="int8", skip=embedding))
    for folder in (tmp_path / "first", tmp_path / "again"):
        pm.save(model, folder)
        model = pm.load(folder, "cpu")
        for each in (model, type(model).from_pretrained(folder)):
            assert type(each.get_output_embeddings().weight) is pm.Weight
            assert logits(each).equal(wanted)
