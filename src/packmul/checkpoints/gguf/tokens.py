"""The tokens at which llama.cpp stops generating, and the one that it starts with."""

from typing import Any

from packmul.checkpoints.gguf.container import TOKEN_TYPES, TOKENS
from packmul.checkpoints.settings import Settings

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Most converters state only one end, so the others are known by their text.
_END_TEXTS = {
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>",
    "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<eos>", "</s>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>",
    "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "[e~[",
}  # fmt: skip
_ORDINARY = 1  # among the types of tokens


def token_fields(general: Settings, vocabulary: int) -> dict[str, Any]:
    """Returns the config's first and last tokens. Like llama.cpp, it ignores an unknown id."""
    texts, types = general.items(TOKENS), general.items(TOKEN_TYPES)
    stated = [_id(general, name) for name in _END_KEYS]
    # In Qwen, `</s>` is an ordinary token: the HTML tag.
    found = [
        index
        for index, text in enumerate(texts)
        if text in _END_TEXTS and not (text == "</s>" and types[index : index + 1] == [_ORDINARY])
    ]
    # In gpt-oss's Harmony format, `<|end|>` closes the reasoning, and the answer follows it.
    if {"<|return|>", "<|call|>"} <= {texts[index] for index in found}:
        found = [index for index in found if texts[index] != "<|end|>"]
    # Gemma 4's `</s>` is the HTML tag too, whatever its type.
    if "<|tool_response>" in (texts[index] for index in found):
        found = [index for index in found if texts[index] != "</s>"]
    ends = [end for end in dict.fromkeys(stated + found) if end in range(vocabulary)]
    return {
        "bos_token_id": _id(general, "bos") if _id(general, "bos") in range(vocabulary) else None,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def _id(general: Settings, name: str) -> int:
    return general.integer(f"tokenizer.ggml.{name}_token_id", default=-1)
