"""Dense bit streams: code `i` of a row takes bits `i * bits` and up, lowest bit first."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def stream_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, count]` -> uint8 `[rows, stream_bytes]`, for widths that divide a byte."""
    per_byte = 8 // bits
    fields = pad(codes, (0, -codes.shape[1] % per_byte)).unflatten(1, (-1, per_byte))
    stream: Tensor = fields[..., 0]
    for field in range(1, per_byte):
        stream = stream | fields[..., field] << field * bits
    return stream


def unpack_bits(stream: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack_bits`."""
    if bits == 8:
        return stream
    # Each byte is spread over a little-endian word, a field to a byte. Unlike interleaving the
    # fields with strided copies, every step is vectorised.
    per_byte = 8 // bits
    words = stream.to({2: torch.int16, 4: torch.int32, 8: torch.int64}[per_byte]).contiguous()
    spread = words
    for field in range(1, per_byte):
        spread = spread | words << field * (8 - bits)
    return spread.view(torch.uint8).bitwise_and_((1 << bits) - 1)[:, :count]
