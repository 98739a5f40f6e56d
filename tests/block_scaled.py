"""Block-scaled operands, and their values in float64. Shares no code with the library."""

import torch

import packmul as pm
from tests.reference import seeded

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
NAMES = ["mxfp8", "mxfp4", "nvfp4"]
BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E2M1 = torch.cat([E2M1, -E2M1])


class Operand:
    """Random codes and scales, narrow enough that float32 holds every sum of products exactly."""

    def __init__(self, name, *shape, seed=0):
        self.name, generator, k = name, seeded(seed), shape[-1]
        self.codes = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
        numbers = E2M1[self.codes.long()]
        if name == "mxfp8":
            self.codes = numbers.to(E4M3).view(torch.uint8)
        sizes = torch.tensor([0.5, 0.75, 1, 1.5] if name == "nvfp4" else [0.25, 0.5, 1, 2])
        sizes = sizes[torch.randint(4, (*shape[:-1], -(-k // BLOCKS[name])), generator=generator)]
        self.scales = sizes.to(E4M3 if name == "nvfp4" else E8M0)
        self.values = numbers * sizes.repeat_interleave(BLOCKS[name], -1)[..., :k]
        self.outer = None
        if name == "nvfp4":
            self.outer = 2.0 ** torch.randint(-1, 2, (*shape[:-1], 1), generator=generator)
            self.values = self.values * self.outer

    def as_weight(self, device, activations=None, **options) -> pm.Weight:
        options |= {"scales": self.scales.to(device), "activations": activations or self.name}
        if self.outer is not None:
            options["outer_scales"] = self.outer.to(device)
        return pm.pack(self.codes.to(device), self.name, **options)

    def as_x(self, device):
        """x and `x_scales`."""
        if self.name == "mxfp8":
            return self.codes.to(device).view(E4M3), self.scales.to(device)
        nibbles = torch.nn.functional.pad(self.codes, (0, self.codes.shape[-1] % 2))
        x = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(device).view(FP4)
        scales = self.scales.to(device)
        return x, scales if self.outer is None else (scales, self.outer.to(device))


def rounded(x, name, static=None):
    """A finite `[M, K]` as the matmul must see it."""
    x, parts = x.cpu().float(), []
    outer = torch.ones(())
    if name == "nvfp4":
        outer = x.abs().amax(1, keepdim=True) / torch.tensor(2688.0) if static is None else static
        outer = torch.as_tensor(outer).clamp(min=2.0**-126)
    for block in (x * (1 / outer)).split(BLOCKS[name], 1):
        amax = block.abs().amax(1, keepdim=True)
        if name == "nvfp4":
            scale = (amax * (1 / 6)).clamp(max=448).to(E4M3).float()
            steps = block * (1 / scale).nan_to_num(posinf=0)
        else:
            needed = amax.double() / (448 if name == "mxfp8" else 6)
            scale = 2 ** needed.log2().ceil().clamp(min=-127)
            steps = (block / scale).float()
        numbers = steps.to(E4M3).double() if name == "mxfp8" else _nearest_e2m1(steps)
        parts.append(numbers * scale.double())
    return torch.cat(parts, 1) * outer.double()


def _nearest_e2m1(steps):
    even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]  # of equal distances, argmin takes the first
    distances = (steps.double().abs().clamp(max=8)[..., None] - even_first).abs()
    return even_first[distances.argmin(-1)].copysign(steps)


def awkward(m, k, dtype):
    """Rows of many sizes: then one each of zeros, with an outlier, tiny, huge and full of ties."""
    x = torch.randn(m, k, generator=seeded(1)) * torch.randn(m, k, generator=seeded(2)).exp()
    limits = torch.finfo(dtype)
    x[1], x[2, k // 2], x[3] = 0, -3e4, x[3] * limits.smallest_normal / 4
    x[4] = x[4].tanh() * limits.max / 2
    x[5] = torch.arange(k) * 7 % 49 / 4 - 6
    x[5, 0] = -6 * 448  # which makes NVFP4's second level 1
    return x.to(dtype)
