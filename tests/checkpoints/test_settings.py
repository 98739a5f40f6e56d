"""A producer's setting that changes values is applied or refused."""

import json

import pytest
import torch

import packmul as pm
from tests.checkpoints import folders
from tests.checkpoints.folders import assert_equal, integers, normal, write
from tests.checkpoints.test_activations import FP8, INT8, SCALE, activations_of, compressed
from tests.checkpoints.test_layouts import gptq

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CODES = normal(32, 64, dtype=torch.float8_e4m3fn)
INVERSE = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
BY_BLOCK = {"weight_scale_method": "block", "weight_block_size": [16, 32]}
FOLDED = {"r1": True, "online_r1_rotation": False, "r2": True, "r3": False, "r4": False}
AWQ = {
    "a.qweight": integers(2**31, 64, 4, dtype=torch.int32),
    "a.qzeros": integers(2**31, 2, 4, dtype=torch.int32),
    "a.scales": normal(2, 32, dtype=torch.float16),
}
PRODUCERS = {
    "awq": ({"quant_method": "awq", "group_size": 32}, AWQ),
    "compressed-tensors": (compressed(dynamic=True), FP8),
    "fp8": ({"quant_method": "fp8"}, FP8),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, FP8 | SCALE),
}


def transforms(*locations):
    uses = [{"targets": ["a"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"r": {"type": "hadamard", "apply": uses}}}}


@pytest.mark.parametrize(
    ("settings", "shape", "block"),
    [
        ({"weight_scale_method": "tensor"}, (), (32, 64)),
        ({}, (32,), (1, 64)),
        (BY_BLOCK, (2, 2), (16, 32)),
        ({"weight_scale_method": "row", "dynamic": {"+:a": BY_BLOCK}}, (2, 2), (16, 32)),
    ],
)
def test_gptqmodels_fp8_scales_divide(tmp_path, settings, shape, block):
    divisors = normal(1, *shape)[0].abs() * 100 + 1
    write(tmp_path, INVERSE | settings, {"a.weight": CODES, "a.weight_scale_inv": divisors})
    spread = divisors.reshape(32 // block[0], -1).kron(torch.ones(block))
    found = pm.load_weights(tmp_path)["a.weight"].dequantize(torch.float32)
    torch.testing.assert_close(found, CODES.float() / spread, rtol=2**-22, atol=0)
    assert activations_of(tmp_path) is None


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize(
    ("rotation", "key"),
    [
        ({"rotation": "hadamard"}, "rotation"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"spinquant_config": {"r2": True}}, "spinquant_config"),
        ({"spinquant_config": FOLDED | {"r4": True}}, "spinquant_config"),
        (transforms("weight_input", "input"), r"r\.apply\[1\]\.location"),
        (transforms("k_cache"), "location"),
    ],
)
def test_rotations_at_run_time_are_refused(tmp_path, producer, rotation, key):
    settings, tensors = PRODUCERS[producer]
    with pytest.raises(ValueError, match=rf"config\.json: .*{key} is .*does not rotate"):
        pm.load_weights(write(tmp_path, settings | rotation, tensors))


def test_a_rotation_counts_even_where_another_file_outranks_it(tmp_path):
    gptq(tmp_path, 4, "gptq_v2")
    own = folders.settings_of(tmp_path)
    folders.edit_settings(tmp_path, rotation_config={"block_size": 32})
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    with pytest.raises(ValueError, match="rotation_config"):
        pm.load_weights(tmp_path)


@pytest.mark.parametrize(
    "rotation",
    [
        transforms("weight_input", "weight_output"),
        {"spinquant_config": FOLDED},
        {"transform_config": {}, "rotation_config": None, "my_own_key": {"rotation": 1}},
    ],
)
def test_rotations_that_lie_in_the_weights_need_nothing(tmp_path, rotation):
    write(tmp_path, compressed(dynamic=True) | rotation, FP8)
    assert_equal(pm.load_weights(tmp_path)["a.weight"], FP8["a.weight"].float())


@pytest.mark.parametrize("activation", ["w4afp8", {"mode": "w4afp8"}])
def test_gptqmodels_fp8_activations_are_followed(tmp_path, activation):
    gptq(tmp_path, 4, "gptq_v2", activation=activation)
    assert activations_of(tmp_path) == "fp8 with a scale for each token"
    assert activations_of(tmp_path, activations=None) is None


def test_gptqmodels_nvfp4_activations_need_the_callers_word(tmp_path):
    gptq(tmp_path, 4, "gptq_v2", activation={"mode": "w4a_nvfp4"})
    folders.edit_tensors(tmp_path, {"a.activation_global_scale_bits": torch.tensor(1)})
    with pytest.raises(ValueError, match=r'activation\.mode is "w4a_nvfp4".*activations=None'):
        pm.load_weights(tmp_path)
    assert activations_of(tmp_path, activations=None) is None


def test_awq_takes_gptqmodels_overrides(tmp_path):
    settings, tensors = PRODUCERS["awq"]
    expected = pm.load_weights(write(tmp_path, settings, tensors))["a.weight"].dequantize()
    write(tmp_path, settings | {"group_size": 128, "dynamic": {"a": {"group_size": 32}}}, tensors)
    assert_equal(pm.load_weights(tmp_path)["a.weight"], expected)


def test_an_inputs_zero_point_is_not_dropped_from_its_rounding(tmp_path):
    write(tmp_path, compressed("int"), INT8 | SCALE | {"a.input_zero_point": torch.tensor([3])})
    with pytest.warns(UserWarning, match="stay in 16 bits"):
        assert activations_of(tmp_path) is None


@pytest.mark.parametrize(
    ("producer", "changes", "extra", "message"),
    [
        ("fp8", {"weight_scale_semantics": "direct"}, "weight_scale_inv", 'semantics is "direct"'),
        ("fp8", {"store_dtype": "nvfp4"}, None, 'store_dtype is "nvfp4"'),
        ("fp8", {}, "weight_zp", r"a\.weight_zp in .* is part of a quantized weight"),
        ("awq", {"backend": "llm-awq"}, None, 'backend is "llm-awq"'),
        ("compressed-tensors", {}, "weight_zero_point", "is not 0, but its codes are floats"),
        (
            "compressed-tensors",
            {"config_groups": {"g": {"targets": ["Linear"], "weights": {"dynamic": True}}}},
            None,
            r"weights\.dynamic is true",
        ),
    ],
)
def test_what_would_change_a_weight_is_refused(tmp_path, producer, changes, extra, message):
    settings, tensors = PRODUCERS[producer]
    write(tmp_path, settings | changes, tensors | ({f"a.{extra}": torch.ones(1)} if extra else {}))
    with pytest.raises(ValueError, match=message):
        pm.load_weights(tmp_path)
