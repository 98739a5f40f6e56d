"""Tiny transformers models with random weights, saved as real checkpoints are."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "user", "assistant", *(f"w{i}" for i in range(61))]
IDS = torch.tensor([[3, 14, 15, 9, 26]])

_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {"intermediate_size": 96}),
    "qwen2": ("Qwen2ForCausalLM", {"intermediate_size": 96}),
    "qwen3": ("Qwen3ForCausalLM", {"intermediate_size": 96}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {"intermediate_size": 96}),
    "mixtral": ("MixtralForCausalLM", {"intermediate_size": 32, "num_key_value_heads": 1}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}


def build(architecture: str = "llama", dtype: torch.dtype = torch.bfloat16, **settings: object):
    name, own = _ARCHITECTURES[architecture]
    kind = getattr(transformers, name)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return kind._from_config(kind.config_class(**_SIZES | own | settings), dtype=dtype).eval()


def save_tokenizer(folder: Path, chat_template: str | None = None) -> None:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def logits(model) -> torch.Tensor:
    ids = IDS.to(model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, **decoder).logits.cpu()
