import pytest
import torch

from packmul.formats import FLOAT_DTYPES, FORMATS, Quantized, Scheme, decode
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from tests.weight.samples import sample


@pytest.mark.parametrize("format", [FORMATS[f"int{bits}"] for bits in range(1, 9)])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_code_with_every_zero_point(format, dtype):
    every = torch.arange(2**format.bits)
    codes, zeros = every.expand(len(every), -1).byte(), every[:, None].byte()
    scales = torch.full((len(every), 1), -0.37, dtype=dtype)
    scale = scales[0].item()

    found = decode(Scheme(format, None, dtype, True), Quantized(codes, scales, zeros), torch.double)
    assert found.equal((every - every[:, None]).double() * scale)
    found = decode(Scheme(format, None, dtype, False), Quantized(codes, scales, None), torch.double)
    assert found[0].equal((every - len(every) // 2).double() * scale)


@pytest.mark.parametrize("k", [1, 31, 32, 33, 100, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_is_exact_for_half_scales_and_short_groups(k, dtype):
    s = sample(3, k, "int8", 32, dtype, zeros=True)
    found = decode(Scheme(FORMATS["int8"], 32, dtype, True), Quantized(s.codes, s.scales, s.zeros))
    assert found.dtype == torch.float32
    assert found.double().equal(s.values)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [1, 7, 8, 301])
def test_a_bit_stream_is_one_little_endian_number(bits, count):
    codes = (torch.arange(2 * count).view(2, count) * 7 % 2**bits).byte()
    stream = pack_bits(codes, bits)
    for row, packed in zip(codes.tolist(), stream.tolist(), strict=True):
        number = sum(code << i * bits for i, code in enumerate(row))
        assert bytes(packed) == number.to_bytes(stream_bytes(count, bits), "little")
    assert unpack_bits(stream, bits, count).equal(codes)
