"""A `device_map`, and accelerate's own offloading."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import packmul as pm
from packmul.nn.joint import Part
from tests.models import tiny

accelerate = pytest.importorskip("accelerate")

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
each_model = pytest.mark.parametrize(
    ("architecture", "format"), [("llama", "int4"), ("gpt_oss", "nvfp4")]
)


def logits(model):
    first = next(model.parameters())
    with torch.no_grad():
        return model(tiny.IDS if first.is_meta else tiny.IDS.to(first.device)).logits.float().cpu()


def expected(model, device):
    return tiny.logits(tiny.unfused(model).to(device)).float().cpu()


def split(device, store):
    rest = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb")
    return dict.fromkeys(rest, device) | {"model.layers.1": store, "lm_head": store}


def assert_close(found, wanted):
    """Fused layers round once where separate ones round twice."""
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.02 * wanted.abs().max().item())


@each_device
@each_model
@pytest.mark.parametrize("way", ["cpu", "disk", "blocks", "dispatch"])
def test_accelerate_offloads_a_model(tmp_path, device, architecture, format, way):
    model = pm.quantize_model(tiny.build(architecture), format)
    wanted, on_cpu, block = expected(model, device), expected(model, "cpu"), model.model.layers[1]
    if way == "disk":
        accelerate.disk_offload(model, tmp_path, device)
    elif way == "dispatch":
        accelerate.dispatch_model(model, split(device, "disk"), offload_dir=tmp_path)
    else:
        whole = [type(block).__name__] if way == "blocks" else None
        accelerate.cpu_offload(model, device, preload_module_classes=whole)
    for _ in range(2):
        assert_close(logits(model), wanted)
        assert all(values.is_meta for values in block.parameters())
    assert isinstance(block.self_attn.q_proj.weight, pm.Weight)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(logits(model.cpu()), on_cpu)


@each_device
@each_model
@pytest.mark.parametrize("door", ["load", "format", "from_pretrained", "config"])
def test_a_device_map_offloads(tmp_path, device, architecture, format, door):
    tiny.build(architecture).save_pretrained(dense := tmp_path / "dense")
    model = pm.quantize_model(tiny.build(architecture), format)
    model.save_pretrained(packed := tmp_path / "packed")
    function, folder, options = {
        "load": (pm.load, packed, {}),
        "format": (pm.load, dense, {"format": format}),
        "from_pretrained": (AutoModelForCausalLM.from_pretrained, packed, {}),
        "config": (
            AutoModelForCausalLM.from_pretrained,
            dense,
            {"quantization_config": pm.PackmulConfig(format)},
        ),
    }[door]
    for store in {"disk", "disk" if device == "cpu" else "cpu"}:
        places = split(device, store)
        loaded = function(folder, device_map=places, offload_folder=tmp_path / store, **options)
        assert_close(logits(loaded), expected(model, device))
        assert loaded.hf_device_map == places
        kept, offloaded = loaded.model.layers
        assert isinstance(kept.self_attn.q_proj, Part)
        assert not any(values.is_meta for values in kept.parameters())
        assert all(values.is_meta for values in offloaded.parameters())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_what_is_on_disk_is_mapped_and_leaves_no_file(tmp_path):
    tiny.build().save_pretrained(tmp_path)
    folder = tmp_path / "offload"
    model = pm.load(tmp_path, format="int4", device_map={"": "disk"}, offload_folder=folder)
    mappings = Path("/proc/self/maps").read_text().count(str(folder))
    assert (mappings, [*folder.iterdir()]) == (len([*model.parameters()]), [])
    assert model.generate(tiny.IDS, max_new_tokens=2).shape == (1, 7)
    for save in (pm.save, type(model).save_pretrained):
        with pytest.raises(ValueError, match="on the meta device"):
            save(model, tmp_path / "out")


@each_device
@pytest.mark.parametrize("head", [None, ["lm_head"]], ids=["lora", "with a head"])
def test_an_adapter_reaches_offloaded_layers(tmp_path, device, head):
    peft = pytest.importorskip("peft")
    pm.save(base := pm.quantize_model(tiny.build(), "nf4"), tmp_path)
    lora = peft.LoraConfig(init_lora_weights=False, modules_to_save=head)
    tuned, places = peft.get_peft_model(base, lora), split(device, "disk")
    if head:
        base.lm_head.modules_to_save.default.weight.data.neg_()
    tuned.save_pretrained(tmp_path / "adapter")
    wanted = logits(tuned)
    offloaded = pm.load(tmp_path, device_map=places)
    assert_close(logits(peft.PeftModel.from_pretrained(offloaded, tmp_path / "adapter")), wanted)
    tuned.save_pretrained(tmp_path)
    for load in (pm.load, AutoModelForCausalLM.from_pretrained):
        if head:
            with pytest.raises(ValueError, match="replaces lm_head, which is offloaded"):
                load(tmp_path, device_map=places)
        else:
            assert_close(logits(load(tmp_path, device_map=places)), wanted)


@each_device
@pytest.mark.parametrize("architecture", ["llama", "jamba"])
@pytest.mark.parametrize("part", ["model.layers.0", "model.layers.1.self_attn.k_proj"])
def test_the_longest_key_decides(tmp_path, device, architecture, part):
    tiny.build(architecture).save_pretrained(tmp_path)
    wanted = logits(pm.load(tmp_path, device, format="int4"))
    model = pm.load(tmp_path, format="int4", device_map={"": device, part: "disk"})
    assert_close(logits(model), wanted)
    for name, values in model.named_parameters():
        assert values.is_meta == name.startswith(part)


def test_auto_counts_the_packed_size(tmp_path):
    dense = tiny.build(num_hidden_layers=8)
    dense.save_pretrained(tmp_path / "dense")
    budget = dense.get_memory_footprint() * 2 // 3
    pm.save(pm.quantize_model(dense, "int4"), tmp_path / "packed")
    for name, options in [("dense", {"format": "int4"}), ("packed", {})]:
        for share, fits in [(1, True), (4, False)]:
            memory = {"max_memory": {"cpu": budget // share}, "offload_folder": tmp_path}
            model = pm.load(tmp_path / name, device_map="auto", **memory, **options)
            assert any(values.is_meta for values in model.parameters()) != fits
            assert_close(logits(model), logits(dense))


def test_the_attention_can_be_chosen(tmp_path):
    tiny.build().save_pretrained(tmp_path)
    model = pm.load(tmp_path, "cpu", format="int4", attn_implementation="eager")
    assert len(model(tiny.IDS, output_attentions=True).attentions) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_implementation": "quick"}, "with attn_implementation='quick'"),
        ({"device_map": "auto", "device": "cpu"}, "device_map and device are both given"),
        ({"device_map": {"": "tape"}}, "device_map is .*, in which a device is 'tape'"),
        ({"device_map": {"model": "disk"}}, r"device_map gives lm_head\.weight no place"),
        ({"max_memory": {"cpu": 1}}, "max_memory and offload_folder need one"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    tiny.build().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        pm.load(tmp_path, format="int4", **options)


def test_a_device_map_asks_for_accelerate(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match="pip install accelerate"):
        pm.load(tmp_path, device_map="auto")
