"""The dtypes that an epilogue can load, round to and store. fp32 holds each of them exactly."""

TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8E4M3",
    "float8_e5m2": "F8E5M2",
    "int8": "S8",
    "uint8": "U8",
    "bool": "Bool",
}
"""From torch's name to the struct in kernels/ptx/types.cuh or kernels/numbers/bytes.cuh."""
