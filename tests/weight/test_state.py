"""The stored form, which every later version must go on reading."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import packmul as pm
from packmul.weight.state import Stored, to_state
from tests.weight.memory import peak_bytes
from tests.weight.samples import each_kind, on_each_device, sample, values_of

# Never regenerate them. Each `NAME.weight_*` comes with the tensor that it means, `NAME.values`.
VERSION_1 = Path(__file__).with_name("version1.safetensors")
VERSION_1_EXPERTS = Path(__file__).with_name("version1_experts.safetensors")


def encoded(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@on_each_device
@pytest.mark.parametrize(
    ("path", "name"),
    [
        *((VERSION_1, name) for name in ("int4", "int4_zeros", "int8_rows", "int8_zeros")),
        *((VERSION_1_EXPERTS, name) for name in ("nvfp4", "mxfp4_fp8_group", "order_int8_static")),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_version_1_loads_and_is_written_back_unchanged(target, path, name):
    file = load_file(path)
    w = Stored.parse(file, f"{name}.weight_").to_weight(torch.float16, target.device)
    assert values_of(w).equal(file[f"{name}.values"].double())
    written = {f"{name}.weight_{part}": tensor for part, tensor in to_state(w).items()}
    stored = {key: tensor for key, tensor in file.items() if key.startswith(f"{name}.weight_")}
    torch.testing.assert_close(written, stored, rtol=0, atol=0)


@on_each_device
@each_kind
@pytest.mark.parametrize("k", [128, 333])
def test_the_state_is_the_documented_one_on_every_device(target, kind, k):
    s = sample(70, k, **kind)
    state = to_state(s.pack(target.device))
    assert all(type(t) is torch.Tensor and t.is_cpu and t.is_contiguous() for t in state.values())
    assert json.loads(bytes(state.pop("header").tolist())) == {
        "version": 1,
        "format": s.format,
        "shape": [70, k],
        "group_size": s.group_size,
        "scale_dtype": str(s.scales.dtype).removeprefix("torch."),
        "zeros": None if s.zeros is None else "integer",
    }
    expected = {"codes": s.codes, "scales": s.scales}
    if s.format == "int4":
        even = torch.nn.functional.pad(s.codes, (0, k % 2))
        expected["codes"] = even[:, 0::2] + 16 * even[:, 1::2]
    if s.zeros is not None:
        expected["zeros"] = s.zeros
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_saving_and_loading_need_no_second_copy_on_the_gpu(cuda):
    layer = pm.Linear(torch.cat([sample(256, 4096).pack(cuda)] * 32))
    peak = peak_bytes(cuda, lambda: layer.load_state_dict(layer.state_dict()))
    assert peak < layer.weight.nbytes / 2


@on_each_device
@each_kind
def test_pickles_keep_values_dtype_and_device(target, kind):
    s, file = sample(20, 100, **kind), io.BytesIO()
    w = s.pack(target.device).half()
    torch.save({"w": w}, file)
    for twin, device in [
        (pickle.loads(pickle.dumps(w)), target.device),
        (torch.load(io.BytesIO(file.getvalue()), weights_only=True)["w"], target.device),
        (torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["w"], torch.device("cpu")),
    ]:
        assert (type(twin), twin.dtype, twin.device) == (pm.Weight, torch.float16, device)
        assert values_of(twin).equal(s.values)


def test_a_pickle_takes_the_layout_of_the_machine_that_reads_it(simulate):
    s = sample(20, 100)
    pickled = pickle.dumps(s.pack())
    simulate("sm_80")
    assert pickle.loads(pickled)._packed.equal(s.pack()._packed)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2, "format": "int9"}, r"from a newer packmul: version is 2; .* \[1\]"),
        ({"version": True}, "version is True"),
        ({"format": "int9"}, "format is 'int9'"),
        ({"order": "permuted"}, r"unknown fields \['order'\]"),
        ({"zeros": "real"}, "zeros is 'real'"),
        ({"zeros": None}, "zeros is present, but its header calls for none"),
        ({"group_size": 0}, "group_size is 0"),
        ({"scale_dtype": "load"}, "scale_dtype is 'load'"),
        ({"activations": "fp8"}, "activations must hold a JSON object"),
        ({"activations": {"format": "mxfp6", "scaling": "group"}}, "format is 'mxfp6'"),
        ({"activations": {"format": "mxfp8", "scaling": "group"}}, "but the weight is int4"),
        ({"activations": {"format": "fp8"}}, "scaling is 'missing'"),
        ({"shape": [1, 8, 128]}, r"its header calls for torch.uint8 \[1, 8, 64\]"),
        ({"shape": [5000, 8, 128]}, "with 1 to 4096 experts"),
        ({"shape": [8, 128.0]}, "it must be a list of integers"),
        ({"shape": [8, -128]}, r"shape \[8, -128\]"),
        ({"shape": [2**30, 2**30]}, r"codes is torch.uint8 \[8, 64\]; its header calls for"),
    ],
)
def test_a_header_that_is_not_understood_is_refused(fields, message):
    state = to_state(sample(8, 128, zeros=True).pack())
    state["header"] = encoded(json.dumps(json.loads(bytes(state["header"].tolist())) | fields))
    with pytest.raises(ValueError, match=message):
        Stored.parse(state)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("header", lambda t: t[:-1], "header is damaged"),
        ("header", lambda t: t + 128, "header is damaged"),
        ("header", lambda t: t.float(), "it must be a torch.uint8 vector"),
        ("header", lambda t: t.repeat(1000), "at most 65536 bytes"),
        ("header", lambda t: t.to("meta"), "header is on the meta device"),
        ("header", lambda t: encoded("[" * 60000), "header is damaged"),
        ("header", lambda t: encoded("[]"), "it must hold a JSON object"),
        ("codes", lambda t: None, "codes is missing"),
        ("codes", lambda t: t[:4], r"codes is torch.uint8 \[4, 64\]"),
        ("scales", lambda t: t.half(), "scales is torch.float16 .* calls for torch.bfloat16"),
        ("scales", lambda t: t * torch.nan, r"scales\[0, 0\] is nan"),
        ("scales", lambda t: t.to("meta"), "scales is on the meta device"),
        ("zeros", lambda t: t | 16, "zeros holds .*; for int4 it must be from 0 to 15"),
    ],
)
def test_a_damaged_part_is_named(part, damage, message):
    state = to_state(sample(8, 128, zeros=True).pack())
    if (damaged := damage(state.pop(part))) is not None:
        state[part] = damaged
    with pytest.raises(ValueError, match=message):
        Stored.parse(state)
