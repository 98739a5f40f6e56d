import math
import shutil
import struct

import pytest
import torch

import packmul as pm
from tests.checkpoints import folders
from tests.checkpoints.folders import integers, write_gguf
from tests.checkpoints.gguf_models import export
from tests.checkpoints.samples import sample
from tests.models import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("architecture", "settings", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, {}),
        ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 2**17}, {}),
        ("llama", {}, {"split_max_tensors": 8}),
        ("qwen2", {}, {}),
        ("qwen3", {"head_dim": 16}, {}),
        ("mixtral", {}, {}),
        ("qwen3_moe", {"norm_topk_prob": True}, {}),
    ],
)
def test_a_file_alone_gives_the_model(tmp_path, architecture, settings, options):
    model = tiny.build(
        architecture, torch.float32, num_key_value_heads=1, initializer_range=0.2, **settings
    )
    export(model, tmp_path / "model.gguf", **options)
    loaded = pm.load(tmp_path, "cpu", dtype=torch.float32)
    assert type(loaded) is type(model)
    assert isinstance(loaded.model.layers[1].self_attn.k_proj, pm.Linear)
    assert not [w for w in loaded.parameters() if w.dim() == 3 and not isinstance(w, pm.Weight)]
    tied = model.config.tie_word_embeddings
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert isinstance(loaded.lm_head, pm.Linear)
    assert isinstance(loaded.model.embed_tokens.weight, pm.Weight)
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["sha256-0123abcd", "model.bin"])
def test_a_file_is_known_by_its_first_bytes(tmp_path, name):
    model = tiny.build(dtype=torch.float32)
    export(model, tmp_path / "a.gguf")
    loaded = pm.load((tmp_path / "a.gguf").rename(tmp_path / name), "cpu", dtype=torch.float32)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), rtol=0, atol=1e-4)


def test_a_missing_part_and_a_choice_of_models_are_named(tmp_path):
    export(tiny.build(dtype=torch.float32), tmp_path / "a.gguf", split_max_tensors=8)
    (tmp_path / "a-00002-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no a-00002-of-00003\.gguf"):
        pm.load_weights(tmp_path)
    shutil.copy(sample("gguf-k-quants") / "model.gguf", tmp_path)
    with pytest.raises(ValueError, match=r"pass one: a-00001-of-00003\.gguf, model\.gguf"):
        pm.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it ends inside its header"),
        (lambda data: data[:100], "it ends inside its header"),
        (lambda data: data[:-100], r"it ends before blk\.0\..*weight does"),
        (lambda data: b"PK" + data[2:], "does not start as a GGUF file does"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "its version is 9"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "more than 65,536 tensors"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "ends inside its header"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    path = folders.copy("gguf-k-quants", tmp_path) / "model.gguf"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.gguf is truncated.*{message}"):
        pm.load_weights(path)


@pytest.mark.parametrize(
    ("name", "shape", "kind", "architecture", "message"),
    [
        ("output", (2, 292), "Q8_K", "llama", "has type Q8_K; packmul implements Q4_0"),
        ("blk.0.ffn_up_exps", (2, 2, 18), "Q4_0", "llama", r"has shape \[2, 2, 32\]"),
        ("blk.0.attn_q", (6, 18), "Q4_0", "llama", "6 rows, which do not make the 2 heads"),
        ("output", (2, 18), "Q4_0", "rwkv7", 'is "rwkv7"; packmul implements llama, qwen2'),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, name, shape, kind, architecture, message):
    tensors = {f"{name}.weight": (integers(1, math.prod(shape)).view(shape).numpy(), kind)}
    metadata = {"attention.head_count": 2, "expert_count": 3}
    write_gguf(tmp_path / "a.gguf", tensors, metadata, architecture)
    with pytest.raises(ValueError, match=rf"a\.gguf.*{message}"):
        pm.load_weights(tmp_path)
