"""Random experts, and their answers in float64 by a loop. Shares no code with the library."""

import torch

import packmul as pm
from tests.reference import random_codes, seeded, small_integers


class Experts:
    """int4 with a bias. Every product with `small_integers` is exact."""

    def __init__(self, count, n, k, dtype=torch.bfloat16, *, ordered=False, size=1, seed=0):
        self.count, self.n, self.k = count, n, k
        codes = random_codes(count * n, k, dtype, exact=True, seed=seed)
        codes.scales *= size
        self.codes, self.scales = (t.unflatten(0, (count, n)) for t in (codes.codes, codes.scales))
        self.dense = codes.dense().view(count, n, k)
        self.bias = small_integers(count, n, dtype=dtype, seed=seed + 2)
        self.g_idx = None
        if ordered:
            order = torch.rand(count, 1, k, generator=seeded(seed)).argsort(2)
            self.g_idx = order[:, 0] // 128
            self.codes = self.codes.take_along_dim(order, 2)
            self.dense = self.dense.take_along_dim(order, 2)

    def pack(self, device, **options) -> pm.Weight:
        g_idx = None if self.g_idx is None else self.g_idx.to(device)
        codes, scales = self.codes.to(device), self.scales.to(device)
        return pm.pack(codes, "int4", scales=scales, group_size=128, g_idx=g_idx, **options)

    def product(self, x, expert):
        return x.double() @ self.dense[expert].T + self.bias[expert].double()


def grouped_product(x, experts, ends):
    y = torch.zeros(len(x), experts.n, dtype=torch.float64)
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        y[start:end] = experts.product(x[start:end], expert)
    return y


def layer_product(x, gate_up, down, ids, weights, gate, round_products=False):
    """The result, and the sum of the sizes of its terms. Hidden rows are rounded to x's dtype."""
    y = torch.zeros(len(x), down.n, dtype=torch.float64)
    sizes = torch.zeros_like(y)
    for expert in ids[(ids >= 0) & (ids < down.count)].unique().tolist():
        tokens, slots = (ids == expert).nonzero().T
        hidden = gate(gate_up.product(x[tokens], expert)).to(x.dtype)
        weight = weights[tokens, slots, None].double()
        product = down.product(hidden, expert)
        y = y.index_add(0, tokens, weight * (product.to(x.dtype) if round_products else product))
        sizes.index_add_(
            0, tokens, weight.abs() * (hidden.double().abs() @ down.dense[expert].abs().T + 4)
        )
    return y, sizes.detach()
