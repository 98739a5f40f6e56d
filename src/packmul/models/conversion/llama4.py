"""Llama 4's block of experts, without the products of the experts that a token did not choose."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from packmul.nn.base import change_class, is_observed
from packmul.nn.variants import BatchedMoE


class SparseLlama4TextMoe(Llama4TextMoe):
    """Runs only the chosen experts. The original gives the others zeros to multiply.

    Pickles of models name this class, so it cannot be moved or renamed.
    """

    dense_class = Llama4TextMoe

    def forward(self, hidden_states: Tensor) -> Any:
        chain = _chain(self)
        if type(chain[-1]) is not BatchedMoE or any(map(is_observed, chain)):
            return super().forward(hidden_states)  # type: ignore[no-untyped-call]
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        scores, ids = scores.topk(self.top_k)
        routed = self.experts(x.unsqueeze(1) * scores.unsqueeze(2), ids)
        return self.shared_expert(x) + routed.sum(1), logits


def route_sparsely(model: Module) -> None:
    for block in model.modules():
        if type(block) is Llama4TextMoe and type(_chain(block)[-1]) is BatchedMoE:
            change_class(block, SparseLlama4TextMoe)


def _chain(block: Module) -> list[Any]:
    """Lists the wrappers of PEFT's LoRA, which pass any argument on, and then the experts."""
    chain: list[Any] = [block._modules["experts"]]
    while type(chain[-1]).__name__ == "ParamWrapper":
        chain.append(chain[-1].base_layer)
    return chain
