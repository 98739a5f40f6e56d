"""The second half of a Llama block in three matmuls, with no element-wise kernel between them.

    hidden = residual + attention @ o.T
    normed = rms_norm(hidden) * gain
    output = hidden + (silu(normed @ gate.T) * (normed @ up.T)) @ down.T

RMSNorm needs a whole row, which no tile has. But it only scales the row, and a row's scale can
wait until after the next matmul. So one epilogue gives the mean square of each 64 channels, and the
next one finishes the mean and applies it.

    python examples/epilogues.py
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import packmul as pm

TOKENS, WIDTH, INNER, EPSILON = 5, 256, 512, 1e-5


def residual_and_squares(acc: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    hidden = acc + residual
    return hidden, hidden * gain, hidden.square().unflatten(-1, (-1, 64)).mean(-1)


def norm_and_gate(acc: Tensor, squares: Tensor) -> Tensor:
    return pm.swiglu(acc * torch.rsqrt(squares.mean(-1, keepdim=True) + EPSILON))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    attention, residual = torch.randn(2, TOKENS, WIDTH, dtype=torch.bfloat16, device=device)
    gain = torch.rand(WIDTH, device=device) + 0.5
    o, gate, up, down = (
        pm.quantize(torch.randn(n, k, dtype=torch.bfloat16, device=device) / k**0.5, "int4")
        for n, k in [(WIDTH, WIDTH), (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
    )
    gate_up = pm.interleave(gate, up)

    hidden, scaled, squares = pm.linear(
        attention, o, epilogue=residual_and_squares, operands=(residual, gain)
    )
    inner = pm.linear(scaled, gate_up, epilogue=norm_and_gate, operands=(squares,))
    output = pm.linear(inner, down, epilogue=torch.add, operands=(hidden,))

    # The same in float32, one step at a time.
    o, gate, up, down = (w.dequantize(torch.float32) for w in (o, gate, up, down))
    hidden = residual + attention.float() @ o.T
    normed = rms_norm(hidden, [WIDTH], gain, EPSILON)
    expected = hidden + (silu(normed @ gate.T) * (normed @ up.T)) @ down.T
    torch.testing.assert_close(output.float(), expected, rtol=0.03, atol=0.05)
    print(f"On {device}, the largest difference is {(output - expected).abs().max():.4f}.")


if __name__ == "__main__":
    main()
