"""`from_pretrained(..., quantization_config=PackmulConfig(...))`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig

import packmul as pm
from tests.models import tiny


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny.build().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def from_pretrained(folder, *arguments, device_map=None, **keywords):
    config = pm.PackmulConfig(*arguments, **keywords)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device_map
    )


@pytest.mark.parametrize(
    ("architecture", "keywords"),
    [
        ("llama", {"format": "int4"}),
        ("llama", {"format": "int3", "symmetric": False, "skip": "o_proj", "fuse": False}),
        ("gpt2", {"format": "int8", "activations": "int8", "batch_invariant": True}),
        ("mixtral", {"format": "nf4"}),
        ("gpt_oss", {"format": "mxfp4"}),
    ],
    ids=str,
)
def test_it_gives_the_model_that_load_gives(tmp_path, architecture, keywords):
    tiny.build(architecture).save_pretrained(tmp_path)
    model, loaded = from_pretrained(tmp_path, **keywords), pm.load(tmp_path, "cpu", **keywords)
    assert repr(model) == repr(loaded)
    assert tiny.logits(model).equal(tiny.logits(loaded))
    assert model.config.quantization_config == pm.PackmulConfig(**keywords)


@pytest.mark.parametrize("save", [pm.save, lambda model, folder: model.save_pretrained(folder)])
def test_what_is_saved_loads(llama, tmp_path, save):
    save(model := from_pretrained(llama, "nf4"), tmp_path)
    assert tiny.logits(pm.load(tmp_path, "cpu")).equal(tiny.logits(model))
    assert tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)).equal(tiny.logits(model))
    with pytest.raises(ValueError, match=r"already quantized.* open it with packmul\.load"):
        from_pretrained(tmp_path)


def test_a_dict_will_do(llama):
    settings = {"quant_method": "packmul", "format": "nf4"}
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=settings)
    assert tiny.logits(model).equal(tiny.logits(from_pretrained(llama, "nf4")))


def test_shapes_that_contradict_the_config_are_refused(llama):
    with pytest.raises(ValueError, match=r"has shape \[96, 64\], but the model needs \[128, 64\]"):
        AutoModelForCausalLM.from_pretrained(
            llama, intermediate_size=128, quantization_config=pm.PackmulConfig()
        )


def test_it_generates_with_a_static_cache(llama):
    model, options = from_pretrained(llama), {"max_new_tokens": 4, "do_sample": False}
    static = model.generate(tiny.IDS, cache_implementation="static", **options)
    assert static.equal(model.generate(tiny.IDS, **options))


def test_transformers_compiles_its_static_cache_loop_on_a_gpu(cuda, tmp_path):
    tiny.build(dtype=torch.float16, initializer_range=0.3).save_pretrained(tmp_path)
    model, ids = from_pretrained(tmp_path, device_map=cuda), tiny.IDS.to(cuda)
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = model.generate(ids, **options, disable_compile=True)
    options |= {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    for _ in range(2):  # the second replays Inductor's graphs
        assert model.generate(ids, **options).equal(expected)
    assert hasattr(model, "_compiled_call")


def test_on_a_gpu(llama, cuda):
    model = from_pretrained(llama, device_map=cuda)
    assert tiny.logits(model).equal(tiny.logits(pm.load(llama, cuda, format="int4")))


def test_bad_arguments_are_refused_at_once(llama):
    with pytest.raises(ValueError, match="int9"):
        pm.PackmulConfig("int9")
    with pytest.raises(ValueError, match="names no module"):
        from_pretrained(llama, skip="nothing")


def test_a_weight_that_cannot_be_quantized_is_named(tmp_path):
    dense = tiny.build()
    dense.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"cannot quantize model\.layers\.1\.mlp\.up_proj"):
        from_pretrained(tmp_path)
