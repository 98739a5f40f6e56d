"""Real weights: a trained encoder, quantized, against itself on the dequantized weights.

PACKMUL_TEST_ENCODER names a folder with sentence-transformers/all-MiniLM-L6-v2 and its tokenizer.
"""

import os

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import packmul as pm
from tests.weight.samples import assert_product, values_of

SENTENCES = [
    "A man is playing a guitar on the street.",
    "Someone performs music outdoors.",
    "The central bank raised interest rates again.",
    "Borrowing has become more expensive.",
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "symmetric"), [("int4", True), ("int8", False)])
@torch.no_grad()
def test_a_trained_encoder_agrees_with_its_dequantized_self(device, format, symmetric):
    if not (folder := os.environ.get("PACKMUL_TEST_ENCODER")):
        pytest.skip("PACKMUL_TEST_ENCODER is not set")
    batch = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    mask = batch["attention_mask"].bool()
    model = pm.load(folder, device, format=format, symmetric=symmetric, dtype=torch.float16)
    reference = AutoModel.from_pretrained(folder, dtype=torch.float64)

    def check_layer(layer, inputs, y):
        assert_product(y, inputs[0], values_of(layer.weight), layer.bias)

    layers = {name: m for name, m in model.named_modules() if isinstance(m, pm.Linear)}
    assert len(layers) == 6 * 6 + 1
    for name, layer in layers.items():
        reference.get_submodule(name).weight.copy_(values_of(layer.weight))
        layer.register_forward_hook(check_layer)

    expected = reference(**batch).last_hidden_state
    found = model(**batch.to(device)).last_hidden_state.cpu().double()
    print(f"largest difference {(found - expected)[mask].abs().max():.4f}")
    torch.testing.assert_close(found[mask], expected[mask], rtol=0.005, atol=0.02)

    # It still knows which sentences belong together.
    embeddings = torch.nn.functional.normalize((found * mask[..., None]).sum(1))
    assert (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1).tolist() == [1, 0, 3, 2]
