"""Whole quantized models, through `save` and `load`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import packmul as pm
from tests.checkpoints import folders
from tests.checkpoints.conftest import _no_network  # noqa: F401  (a fixture)
from tests.checkpoints.test_save import files
from tests.models import tiny
from tests.models.test_load import assert_same_model
from tests.weight.memory import peak_bytes

UP = "model.layers.1.mlp.up_proj"


def saved(folder, architecture="llama", format="int4", **settings):
    model = pm.quantize_model(tiny.build(architecture, **settings), format)
    pm.save(model, folder)
    return model


@pytest.mark.parametrize("format", ["int4", "nf4"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert", "mixtral", "gpt_oss", "t5"])
def test_a_model_comes_back_as_it_was(tmp_path, architecture, format):
    model = saved(tmp_path, architecture, format)
    loaded = pm.load(tmp_path, "cpu")
    assert_same_model(loaded, model)
    assert repr(loaded) == repr(model)


def test_ties_and_settings_are_kept(tmp_path):
    model = pm.quantize_model(tiny.build(tie_word_embeddings=True).half(), "int8", skip="o_proj")
    model.generation_config.max_new_tokens = 7
    pm.save(model, tmp_path)
    assert "lm_head.weight" not in pm.load_weights(tmp_path)
    ignored = ["lm_head", *(f"model.layers.{i}.self_attn.o_proj" for i in range(2))]
    assert folders.settings_of(tmp_path)["ignore"] == ignored
    loaded = pm.load(tmp_path, "cpu", batch_invariant=True)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (torch.float16, 7)
    assert loaded.get_submodule(UP).batch_invariant


def test_wrappers_leave_no_trace(tmp_path):
    model = saved(tmp_path / "plain", "mixtral")
    blocks = model.model.layers
    blocks[0], blocks[1].mlp = checkpoint_wrapper(blocks[0]), torch.compile(blocks[1].mlp)
    pm.save(torch.nn.DataParallel(torch.compile(model)), tmp_path / "wrapped")
    assert files(tmp_path / "wrapped") == files(tmp_path / "plain")


def test_a_ddp_model_saves_the_model_inside(tmp_path):
    model, store = saved(tmp_path / "plain"), torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        pm.save(wrapped, tmp_path / "wrapped")
    finally:
        torch.distributed.destroy_process_group()
    assert files(tmp_path / "wrapped") == files(tmp_path / "plain")


def test_a_new_tokenizer_replaces_all_of_the_old_one(tmp_path):
    tiny.save_tokenizer(tmp_path / "new")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    model = saved(folder := tmp_path / "model")
    tiny.save_tokenizer(folder, chat_template="old")
    (folder / "adapter_config.json").write_text("{}")
    pm.save(model, folder, overwrite=True)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == "old"
    assert not (folder / "adapter_config.json").exists()
    pm.save(model, folder, tokenizer=tokenizer, overwrite=True)
    found = transformers.AutoTokenizer.from_pretrained(folder)
    assert (found.chat_template, found.encode("w0 w2")) == (None, [3, 5])


def test_a_quantized_head_outranks_the_tie(tmp_path):
    model = tiny.build(tie_word_embeddings=True)
    model.lm_head = pm.Linear.from_dense(model.lm_head, "int4")
    pm.save(model, tmp_path)
    assert_same_model(pm.load(tmp_path, "cpu"), model)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_tensors_get_the_names_that_the_architecture_is_published_with(tmp_path, architecture):
    tiny.build(architecture).save_pretrained(tmp_path / "dense")
    pm.save(pm.load(tmp_path / "dense", "cpu", format="int4"), tmp_path / "packed")
    expected = load_file(tmp_path / "dense/model.safetensors").keys()
    assert pm.load_weights(tmp_path / "packed").keys() == expected


@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
def test_transformers_opens_it_through_compressed_tensors(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model, dense = saved(tmp_path, format=format), tiny.build()
    with torch.no_grad():
        for name, w in tiny.unfused(model).named_parameters():
            dense.get_parameter(name).copy_(w.dequantize() if isinstance(w, pm.Weight) else w)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(tiny.logits(theirs), tiny.logits(dense), rtol=0, atol=0)
    with pytest.raises(ValueError, match="has the layers of transformers' CompressedTensors"):
        pm.save(theirs, tmp_path / "again")


@pytest.mark.parametrize("format", ["int3", "nf4"])
def test_loading_holds_the_packed_model_and_two_dense_layers_at_most(tmp_path, format):
    model = tiny.build(hidden_size=512, intermediate_size=8192, num_hidden_layers=1)
    for name in ("gate_proj", "up_proj", "down_proj"):
        shape = getattr(model.model.layers[0].mlp, name).weight.shape
        row = pm.quantize(folders.normal(64, shape[1], dtype=torch.bfloat16), format)
        setattr(model.model.layers[0].mlp, name, pm.Linear(torch.cat([row] * (shape[0] // 64))))
    pm.save(model, tmp_path)
    packed = sum(p.nbytes for p in model.parameters())
    peak = peak_bytes(torch.device("cpu"), lambda: pm.load(tmp_path, "cpu"))
    assert packed <= peak <= packed + 2 * (512 * 8192 * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"intermediate_size": 128},
            r"weight_packed in .* has shape .*96.*, but config.json .*128",
        ),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.* and 8 more tensors"),
        ({"num_hidden_layers": 1}, "leaves no place in the model for model.layers.1"),
        ({"quantization_config": None}, "config has no quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    saved(tmp_path)
    folders.edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        pm.load(tmp_path, "cpu")


def test_a_config_in_other_letter_case_loads_as_the_clean_one(tmp_path):
    model, path = saved(tmp_path, rms_norm_eps=0.1), tmp_path / "config.json"
    fields = json.loads(path.read_text()) | {"model_type": "Llama", "mine": 1}
    path.write_text(json.dumps({key.title(): value for key, value in fields.items()}))
    assert_same_model(pm.load(tmp_path, "cpu"), model)


@pytest.mark.parametrize(
    ("architecture", "dense", "kept"),
    [("gpt2", "c_fc", "c_attn"), ("gpt_oss", "q_proj", "o_proj"), ("mixtral", "q_proj", "experts")],
)
def test_a_format_quantizes_the_quantized_layers_again(tmp_path, architecture, dense, kept):
    model = tiny.build(architecture, num_hidden_layers=1)
    pm.save(pm.quantize_model(model, "mxfp4", activations="mxfp4", skip=dense), tmp_path)
    merged = {"format": "fp4", "group_size": 128}
    for activations, rounding in (("auto", None), ("fp8", "fp8")):
        again = pm.load(tmp_path, "cpu", skip=kept, activations=activations, **merged)
        for name, w in model.named_parameters():
            found = again.get_parameter(name)
            assert type(found) is type(w)
            if isinstance(w, pm.Weight) and kept not in name:
                w = pm.quantize(w.dequantize(), activations=rounding, **merged)
                assert found._layout == w._layout
            assert found.dequantize().equal(w.dequantize())


def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path):
    model = saved(tmp_path)
    folders.edit_tensors(tmp_path, {f"{UP}.bias": torch.zeros(96)})
    assert_same_model(pm.load(tmp_path, "cpu"), model)
    folders.edit_tensors(tmp_path, {f"{UP}.bias": torch.ones(96)})
    with pytest.raises(ValueError, match=f"no place in the model for {UP}.bias"):
        pm.load(tmp_path, "cpu")


def quantize_to_fp8(model, folder, suffixes):
    model.save_pretrained(folder)
    names = [name for name in load_file(folder / "model.safetensors") if name.endswith(suffixes)]
    changes = {name: lambda dense: (dense * 64).to(torch.float8_e4m3fn) for name in names}
    folders.edit_tensors(folder, changes | {f"{n}_scale_inv": torch.tensor(2**-6) for n in names})
    folders.edit_config(folder, quantization_config={"quant_method": "fp8"})


def test_a_layer_with_its_own_forward_is_dequantized_with_a_warning(tmp_path):
    quantize_to_fp8(tiny.build("mixtral"), tmp_path, ("gate.weight",))
    with pytest.warns(UserWarning, match="Router layers .* so their weights are dequantized"):
        model = pm.load(tmp_path, "cpu")
    stored = pm.load_weights(tmp_path)["model.layers.0.block_sparse_moe.gate.weight"]
    assert model.model.layers[0].mlp.gate.weight.equal(stored.dequantize())


def test_a_quantized_checkpoint_loads_onto_the_gpu(cuda, tmp_path):
    model = saved(tmp_path)
    loaded = pm.load(tmp_path)
    assert {p.device for p in loaded.parameters()} == {cuda}
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), rtol=0, atol=0.02)
    with pytest.raises(TypeError, match=r"on a GPU it must be torch\.float16"):
        pm.load(tmp_path, dtype=torch.float32)
