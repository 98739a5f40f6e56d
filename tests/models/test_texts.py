"""Text files, their windows, and text that a model samples itself."""

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from packmul.models.texts import cut_windows, read_text, sample_text
from tests.models import tiny


def test_a_file_is_read_as_utf8_without_its_mark(tmp_path):
    (path := tmp_path / "text").write_bytes("\ufeffnaïve 文".encode())
    assert read_text("--text", path) == "naïve 文"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        ("naïve".encode("latin-1"), "is not UTF-8: see byte 2"),
        ("plain".encode("utf-16-le"), "is not UTF-8"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=f"--text is '.*text', which {problem}"):
        read_text("--text", tmp_path / "text")


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes").write_text("w1")
    assert read_text("--text", "~/notes") == "w1"


def test_windows_start_as_the_tokenizer_starts_a_text(tmp_path):
    tiny.save_tokenizer(tmp_path)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), "w0 w1 w2 w3 w4"
    assert [w.tolist() for w in cut_windows("text", text, tokenizer, 3, 5)] == [[3, 4, 5], [6, 7]]
    marks = [("user", 1), ("assistant", 2)]  # as BERT's [CLS] and [SEP], of which neither is a BOS
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "user $A assistant", None, marks
    )
    windows = cut_windows("text", text, tokenizer, 4, 5)
    assert [w.tolist() for w in windows] == [[1, 3, 4, 5], [1, 6, 7]]
    with pytest.raises(ValueError, match="text is too short: it has 5 tokens, and needs 6"):
        cut_windows("text", text, tokenizer, 3, 6)


def test_samples_depend_on_the_seed_alone():
    model = tiny.build("gpt2", torch.float32)
    first, state = sample_text(model, 4, 12, seed=1), torch.get_rng_state()
    model.train().generation_config.update(eos_token_id=[*range(60)], repetition_penalty=9.0)
    assert first.shape == (4, 12)
    assert torch.equal(sample_text(model, 4, 12, seed=1), first)
    assert not torch.equal(sample_text(model, 4, 12, seed=2), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert model.generation_config.repetition_penalty == 9


def test_samples_follow_the_models_distribution():
    model = tiny.build("llama", torch.float32)
    shares = torch.zeros(len(tiny.WORDS))
    shares[5:8] = torch.tensor([0.6, 0.3, 0.1])
    model.lm_head.register_forward_hook(lambda _, __, logits: shares.log().expand_as(logits))
    drawn = sample_text(model, 500, 9, seed=0)[:, 1:].flatten()
    found = drawn.bincount(minlength=len(shares)) / len(drawn)
    torch.testing.assert_close(found, shares, rtol=0.1, atol=0)


def test_a_broken_model_is_not_sampled():
    model = tiny.build("gpt2", torch.float32)
    model.transformer.ln_f.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="its logits hold NaN or Inf"):
        sample_text(model, 2, 4, seed=0)
