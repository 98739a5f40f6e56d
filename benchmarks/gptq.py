"""Quantizes a model with llm-compressor's GPTQ at its defaults: symmetric int4 in groups of 64.

`benchmarks.quality` runs this in a process of its own, as llm-compressor pins its own versions of
transformers and compressed-tensors. Its groups must divide K, which 128 does not in SmolLM2.
"""

import sys
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS = {"num_bits": 4, "strategy": "group", "group_size": 64, "scale_dtype": "torch.bfloat16"}


def main(source: str, text: str, window: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(Path(text).read_text("utf-8"), verbose=False, return_tensors="pt").input_ids[0]
    rows = [{"input_ids": row} for row in ids.split(int(window))]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    group = {"targets": ["Linear"], "weights": WEIGHTS}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=DataLoader(rows),
        recipe=GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"]),
    )
    model.to(torch.bfloat16).save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
