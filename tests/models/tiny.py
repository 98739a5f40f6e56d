"""Tiny transformers models with random weights, saved as real checkpoints are."""

import copy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

import packmul as pm
from packmul.models import fusion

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
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 1}
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {"intermediate_size": 96}),
    "qwen2": ("Qwen2ForCausalLM", {"intermediate_size": 96}),
    "qwen3": ("Qwen3ForCausalLM", {"intermediate_size": 96}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {"intermediate_size": 96}),
    "mixtral": ("MixtralForCausalLM", {"intermediate_size": 32, **_MIXTURE}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 32, **_MIXTURE}),
    "gpt_oss": ("GptOssForCausalLM", {"intermediate_size": 96, "head_dim": 32, **_MIXTURE}),
    "jamba": (
        "JambaForCausalLM",
        {"intermediate_size": 32, "attn_layer_period": 2, "attn_layer_offset": 1, **_MIXTURE},
    ),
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
        model = kind._from_config(kind.config_class(**_SIZES | own | settings), dtype=dtype)
        for name, values in model.named_parameters():
            if name.endswith("_proj_bias"):  # those of experts, which start as zeros
                torch.nn.init.normal_(values, std=model.config.initializer_range)
    return model.eval()


def family(name: str, **settings: object):
    """A float32 model of one of the families that packmul fuses, by its classes' prefix."""
    kind = getattr(transformers, f"{name}ForCausalLM")
    own = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    own |= {"intermediate_size": 96, "head_dim": 32, "pad_token_id": None}
    if "Moe" in name or name == "GptOss":
        own |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
        own |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return kind(kind.config_class(**_SIZES | own | settings)).eval()


def unfused(model):
    """A copy, in which each layer has parameters of its own."""
    fusion.unfuse(twin := copy.deepcopy(model))
    return twin


@torch.no_grad()
def dequantized(model, dtype: torch.dtype = torch.float32):
    """A model of transformers' own modules with the same values, on the CPU."""
    twin = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype).eval()
    model, state = unfused(model), {}
    for name, values in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        values = values.dequantize(dtype) if isinstance(values, pm.Weight) else values
        path, _, own = name.rpartition(".")
        if isinstance(model.get_submodule(path), pm.MoE):
            experts = twin.get_submodule(path)
            if "gate_up" in own and experts.has_gate and experts.is_concatenated:
                values = torch.cat([values[:, 0::2], values[:, 1::2]], 1)
            values = values.mT if experts.is_transposed and "bias" not in own else values
            own = own.replace("up", "up_proj").replace("down", "down_proj")
            name = f"{path}.{own if experts.has_gate else own.removeprefix('gate_')}"
        elif own == "weight" and type(model.get_submodule(path)) is pm.Linear:
            values = values.T if type(twin.get_submodule(path)) is Conv1D else values
        state[name] = values
    twin.load_state_dict({name: state[name] for name in twin.state_dict()})
    return twin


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
