"""Dense bit streams: code `i` of a row takes bits `i * bits` and up, lowest bit first."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def stream_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 `[rows, count]` into uint8 `[rows, stream_bytes]`."""
    if 8 % bits:
        return _pack_octets(codes, bits)
    per_byte = 8 // bits
    fields = pad(codes, (0, -codes.shape[1] % per_byte)).unflatten(1, (-1, per_byte))
    stream: Tensor = fields[..., 0]
    for field in range(1, per_byte):
        stream = stream | fields[..., field] << field * bits
    return stream


def unpack_bits(stream: Tensor, bits: int, count: int) -> Tensor:
    """Undoes `pack_bits`."""
    if bits == 8:
        return stream
    if 8 % bits:
        return _unpack_octets(stream, bits, count)
    # Each byte is spread over a little-endian word, a field to a byte. Unlike interleaving the
    # fields with strided copies, every step is vectorised.
    per_byte = 8 // bits
    words = stream.to({2: torch.int16, 4: torch.int32, 8: torch.int64}[per_byte]).contiguous()
    spread = words
    for field in range(1, per_byte):
        spread = spread | words << field * (8 - bits)
    return spread.view(torch.uint8).bitwise_and_((1 << bits) - 1)[:, :count]


def _pack_octets(codes: Tensor, bits: int) -> Tensor:
    """Eight codes fill `bits` bytes. As one int64, they close ranks in twos, fours and eights."""
    rows, count = codes.shape
    octets = codes.new_zeros(rows, -(-count // 8), 8)
    octets.flatten(1)[:, :count] = codes
    words = octets.view(torch.int64)
    for run in (1, 2, 4):
        mask = _even_runs(run, bits)
        words = words & mask | (words >> 8 * run & mask) << bits * run
    return words.view(torch.uint8)[..., :bits].flatten(1)[:, : stream_bytes(count, bits)]


def _unpack_octets(stream: Tensor, bits: int, count: int) -> Tensor:
    stream = stream[:, : stream_bytes(count, bits)]
    octets = stream.new_zeros(len(stream), -(-count // 8), 8)
    spare = octets.shape[1] * bits - stream.shape[1]
    octets[..., :bits] = pad(stream, (0, spare)).unflatten(1, (-1, bits))
    words = octets.view(torch.int64)
    for run in (4, 2, 1):
        mask = _even_runs(run, bits)
        words = words & mask | (words >> bits * run & mask) << 8 * run
    return words.view(torch.uint8).flatten(1)[:, :count]


def _even_runs(run: int, bits: int) -> int:
    """Masks `run` adjacent codes at the bottom of every `2 * run` bytes."""
    return sum((1 << bits * run) - 1 << start for start in range(0, 64, 16 * run))
