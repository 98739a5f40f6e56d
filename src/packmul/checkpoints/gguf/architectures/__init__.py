"""Undoes what llama.cpp's converter does to the keys, names and tensors of each family."""

from packmul.checkpoints.gguf.architectures import gemma, gpt, llama, recurrent, t5
from packmul.checkpoints.gguf.architectures.base import Architecture

# The keys are the values of `general.architecture`.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": llama.Llama,
    "qwen2": llama.Qwen2,
    "qwen2moe": llama.Qwen2Moe,
    "qwen3": llama.Qwen3,
    "qwen3moe": llama.Qwen3Moe,
    "qwen35": recurrent.Qwen35,
    "qwen35moe": recurrent.Qwen35Moe,
    "bloom": gpt.Bloom,
    "deci": llama.Llama,
    "falcon": gpt.Falcon,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": llama.GptOss,
    "gpt2": gpt.Gpt2,
    "lfm2": recurrent.Lfm2,
    "mamba": recurrent.Mamba,
    "minimax-m2": llama.MiniMaxM2,
    "nemotron": gpt.Nemotron,
    "phi3": llama.Phi3,
    "stablelm": gpt.StableLm,
    "starcoder2": gpt.Starcoder2,
    "t5": t5.T5,
    "t5encoder": t5.T5Encoder,
}
