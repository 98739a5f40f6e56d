"""Llama 4's block of experts, without the products of the experts that a token did not choose."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from packmul.nn.base import change_class, is_observed
from packmul.nn.variants import BatchedMoE


class SparseLlama4TextMoe(Llama4TextMoe):
    """Runs only the chosen experts. The original gives the others zeros to multiply."""

    def forward(self, hidden_states: Tensor) -> Any:
        experts = self._modules["experts"]
        if type(experts) is not BatchedMoE or is_observed(experts):
            return super().forward(hidden_states)  # type: ignore[no-untyped-call]
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        scores, ids = scores.topk(self.router.top_k)
        routed = experts.each(x.unsqueeze(1) * scores.unsqueeze(2), ids)
        return self.shared_expert(x) + routed.sum(1), logits


def route_sparsely(model: Module) -> None:
    for block in model.modules():
        if type(block) is Llama4TextMoe and type(block._modules["experts"]) is BatchedMoE:
            change_class(block, SparseLlama4TextMoe)
