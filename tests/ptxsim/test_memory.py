"""What a kernel is given: mapped ranges of the host's memory, and tensor maps."""

import numpy as np
import pytest

import ptxsim

TENSOR = {
    "address": 256,
    "element_bytes": 2,
    "shape": (100, 10),
    "strides": (208,),
    "box": (64, 8),
    "swizzle": 128,
}


def read(memory, *addresses):
    return memory.load(np.array(addresses), 4, early=False).view(np.int32).ravel().tolist()


def test_the_gaps_of_a_view_are_out_of_bounds():
    whole = np.arange(32, dtype=np.int32).reshape(4, 8)
    memory, start = ptxsim.Memory(), whole.ctypes.data
    memory.map_strided(start + 8, [4, 3, 4], [32, 4, 1], "the view")
    assert read(memory, start + 8, start + 48) == [2, 12]
    with pytest.raises(ptxsim.OutOfBounds, match="a gap between the elements of the view"):
        read(memory, start + 8, start + 20)


def test_views_may_fill_each_others_gaps():
    whole = np.arange(32, dtype=np.int32).reshape(4, 8)
    memory, start = ptxsim.Memory(), whole.ctypes.data
    for offset in (0, 16):
        memory.map_strided(start + offset, [4, 16], [32, 1])
    assert read(memory, *range(start, start + 128, 4)) == list(range(32))
    memory.store(np.array([start + 16, start + 32]), np.zeros((2, 4), np.uint8), early=False)
    assert whole[0, 4] == whole[1, 0] == 0


def test_lanes_may_go_to_different_tensors():
    memory, arrays = ptxsim.Memory(), [np.full(1, value, np.int32) for value in (5, 6)]
    for array in arrays:
        memory.map(array.ctypes.data, 4)
    assert read(memory, *[array.ctypes.data for array in arrays]) == [5, 6]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("address", 264),
        ("element_bytes", 3),
        ("shape", (100, 0)),
        ("strides", (200,)),
        ("strides", ()),
        ("box", (64, 257)),
        ("box", (60, 8)),
        ("box", (128, 8)),
        ("swizzle", 16),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(name, value):
    assert len(ptxsim.encode_tensor_map(**TENSOR)) == 128
    with pytest.raises(ValueError, match=f"^{name}="):
        ptxsim.encode_tensor_map(**TENSOR | {name: value})
