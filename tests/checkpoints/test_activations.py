"""Whose choice of activations holds: the checkpoint's, or the caller's."""

import pytest
import torch
import transformers

import packmul as pm
from tests.checkpoints import folders
from tests.checkpoints.folders import integers, normal, write
from tests.models import tiny
from tests.models.test_load import assert_same_model

pytestmark = pytest.mark.filterwarnings("error:.*stay in 16 bits")

TOKEN, GROUP = "with a scale for each token", "with a scale for each 128"
STATIC = "with a static scale"
FP8 = {"a.weight": normal(8, 256, dtype=torch.float8_e4m3fn), "a.weight_scale": torch.ones(1)}
BLOCKS = FP8 | {"a.weight_scale": torch.ones(1, 2)}
INT8 = FP8 | {"a.weight": integers(256, 8, 256).view(torch.int8)}
SCALE = {"a.input_scale": torch.tensor([0.25], dtype=torch.bfloat16)}
NIBBLES = integers(256, 8, 128)
NV_SCALES = {"a.weight_scale": torch.ones(8, 16).to(torch.float8_e4m3fn)}
MX_SCALES = {"a.weight_scale": torch.full((8, 8), 127, dtype=torch.uint8)}
NVFP4 = NV_SCALES | {"a.weight_packed": NIBBLES, "a.weight_global_scale": torch.ones(1)}
MODELOPT = NV_SCALES | {"a.weight": NIBBLES, "a.weight_scale_2": torch.ones(())}
MX, NV_STATIC = "with a scale for each 32", "nvfp4 with a scale for each 16 under a static scale"
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(weights="float", **inputs):
    group = {"targets": ["Linear"], "weights": {"type": weights, "strategy": "tensor"}}
    group["input_activations"] = {"num_bits": 8, "type": weights, "symmetric": True} | inputs
    layout = f"{weights}-quantized"
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


def block_scaled(layout, bits, **inputs):
    both = {"type": "float", "num_bits": bits, "strategy": "group", "group_size": 32}
    both |= {"strategy": "tensor_group", "group_size": 16} if layout.startswith("nv") else {}
    group = {"targets": ["Linear"], "weights": both, "input_activations": both | inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


def activations_of(folder, **keywords):
    (w,) = pm.load_weights(folder, **keywords).values()
    kind = w._layout.scheme.activations
    assert kind is None or str(kind) in repr(w)
    assert w._x_scale is None or w._x_scale.item() == 0.25
    return kind and str(kind).replace(" activations", "")


@pytest.mark.parametrize(
    ("settings", "tensors", "expected"),
    [
        (compressed(strategy="token", dynamic=True), FP8, f"fp8 {TOKEN}"),
        (compressed(strategy="tensor", dynamic=True), FP8, f"fp8 {TOKEN}"),
        (compressed(strategy="group", group_size=128, dynamic=True), FP8, f"fp8 {GROUP}"),
        (compressed(strategy="tensor"), FP8 | SCALE, f"fp8 {STATIC}"),
        (compressed("int", strategy="token", dynamic=True), INT8, f"int8 {TOKEN}"),
        (
            compressed("int"),
            INT8 | SCALE | {"a.input_zero_point": integers(1, 1)},
            f"int8 {STATIC}",
        ),
        (DEEPSEEK, BLOCKS, f"fp8 {GROUP}"),
        (DEEPSEEK | {"scale_fmt": "ue8m0"}, BLOCKS, f"fp8 {GROUP} (a power of two, by rceil)"),
        ({"quant_method": "fp8"}, FP8, f"fp8 {TOKEN}"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, FP8 | SCALE, f"fp8 {STATIC}"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, FP8 | SCALE, f"fp8 {STATIC}"),
        ({"quant_method": "bitnet"}, FP8 | {"a.weight": integers(3, 2, 256)}, f"int8 {TOKEN}"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, MODELOPT | SCALE, NV_STATIC),
        (
            block_scaled("nvfp4-pack-quantized", 4, dynamic="local"),
            NVFP4 | {"a.input_global_scale": torch.tensor([4.0])},
            NV_STATIC,
        ),
        (
            block_scaled("mxfp4-pack-quantized", 4, dynamic=True, scale_dtype="torch.uint8"),
            MX_SCALES | {"a.weight_packed": NIBBLES},
            f"mxfp4 {MX} (a power of two, by even)",
        ),
        (
            block_scaled("mxfp8-quantized", 8, dynamic=True, scale_dtype="torch.uint8"),
            FP8 | MX_SCALES,
            f"mxfp8 {MX}",
        ),
    ],
)
def test_the_checkpoints_choice_holds_unless_the_caller_says_none(
    tmp_path, settings, tensors, expected
):
    assert activations_of(write(tmp_path, settings, tensors)) == expected
    assert activations_of(tmp_path, activations=None) is None


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        (compressed("int", symmetric=False, dynamic=True), INT8, "a kind that packmul lacks"),
        (compressed(num_bits=4, dynamic=True), FP8, "a kind that packmul lacks"),
        (compressed(strategy="group", group_size=32, dynamic=True), FP8, "a kind that packmul"),
        (compressed(strategy="channel"), FP8 | SCALE, "a kind that packmul lacks"),
        (compressed(strategy="tensor"), FP8, "not every layer has exactly one input_scale"),
        (compressed("int", type="float"), INT8 | SCALE, "do not suit its weights .* of int8"),
    ],
)
def test_a_choice_that_we_cannot_honour_warns(tmp_path, settings, tensors, reason):
    with pytest.warns(UserWarning, match=f"{reason}.* activations stay in 16 bits"):
        assert activations_of(write(tmp_path, settings, tensors)) is None
    assert activations_of(tmp_path, activations=None) is None  # and is silent


def test_the_caller_may_force_a_type_or_a_scale(tmp_path):
    write(tmp_path, DEEPSEEK, BLOCKS)
    assert activations_of(tmp_path, activations="fp8") == f"fp8 {GROUP}"
    assert activations_of(tmp_path, activations="fp8", activation_scale="token") == f"fp8 {TOKEN}"
    assert activations_of(tmp_path, activations="fp8", activation_scale=0.25) == f"fp8 {STATIC}"
    with pytest.raises(ValueError, match=r"cannot read a\.weight in .*activations is 'int8'"):
        pm.load_weights(tmp_path, activations="int8")


def test_a_static_scale_must_be_positive(tmp_path):
    write(tmp_path, compressed(), FP8 | {"a.input_scale": torch.zeros(1)})
    with pytest.raises(ValueError, match=r"cannot read a\.weight in .*scale is 0\.0; it must be"):
        pm.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "format", "activations", "scale"),
    [
        ("llama", "int8", "int8", "token"),
        ("llama", "ternary", "int8", 0.25),
        ("mixtral", "fp8", "fp8", 0.25),
        ("mixtral", "int4", "int8", "group"),
        ("gpt_oss", "mxfp4", "fp8", "token"),
        ("llama", "mxfp4", "mxfp8", "token"),
        ("llama", "mxfp4", "mxfp4", "token"),
        ("llama", "nvfp4", "nvfp4", "token"),
        ("llama", "nvfp4", "nvfp4", 0.003),  # which no float32 is the reciprocal of
        ("mixtral", "nvfp4", "nvfp4", 2**-9),
    ],
)
def test_a_model_keeps_the_choice_through_save_and_load(
    tmp_path, architecture, format, activations, scale
):
    dense, packed = tmp_path / "dense", tmp_path / "packed"
    keywords = {"activations": activations, "activation_scale": scale}
    model = tiny.build(architecture, num_hidden_layers=1)
    model.save_pretrained(dense)
    wide = pm.load(dense, "cpu", format=format)
    pm.quantize_model(model, format, **keywords)
    assert not tiny.logits(model).equal(tiny.logits(wide))
    assert_same_model(pm.load(dense, "cpu", format=format, **keywords), model)
    pm.save(model, packed)
    assert_same_model(pm.load(packed, "cpu"), model)
    assert_same_model(pm.load(packed, "cpu", activations=None), wide)
    pm.save(wide, packed, overwrite=True)
    assert_same_model(pm.load(packed, "cpu", **keywords), model)


@pytest.mark.parametrize(
    ("format", "activations", "scale"),
    [("int8", "int8", "token"), ("fp8", "fp8", 0.01), ("int4", "fp8", "group")],
)
def test_compressed_tensors_rounds_the_activations_as_we_do(tmp_path, format, activations, scale):
    pytest.importorskip("compressed_tensors")
    model = tiny.build(dtype=torch.float32, hidden_size=128, intermediate_size=256)
    pm.save(
        pm.quantize_model(model, format, activations=activations, activation_scale=scale), tmp_path
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tiny.logits(theirs)  # which decompresses it
    name, x = "model.layers.0.mlp.down_proj", normal(1, 3, 256)
    ours, found = model.get_submodule(name), theirs.get_submodule(name)(x)
    unrounded = x @ ours.weight.dequantize().T
    assert not found.allclose(unrounded, atol=1e-4)
    # Its int8 scale is amax / 127.5, where ours is amax / 127.
    torch.testing.assert_close(found, ours(x), rtol=0, atol=0.02 if format == "int8" else 1e-4)
    assert folders.settings_of(tmp_path)["config_groups"]["group_0"]["input_activations"]


@pytest.mark.parametrize(("name", "scale"), [("nvfp4", 2**-9), ("mxfp8", "token")])
def test_compressed_tensors_reads_block_scaled_activations(tmp_path, name, scale):
    pytest.importorskip("compressed_tensors")
    model = tiny.build(dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    pm.save(pm.quantize_model(model, name, activations=name, activation_scale=scale), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tiny.logits(theirs)  # which decompresses it, into bfloat16
    path, x = "model.layers.0.mlp.down_proj", normal(1, 3, 256)
    ours, found = model.get_submodule(path), theirs.get_submodule(path).float()(x)
    rounding = (ours(x) - x @ ours.weight.dequantize(torch.float32).T).norm()
    assert (ours(x) - found).norm() < rounding / 20


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activations": "fp4"}, "activations is 'fp4'; it must be 'auto', None, 'fp8', 'int8', "),
        ({"activation_scale": "group"}, "activation_scale is 'group', which needs activations="),
        ({"activations": "fp8", "activation_scale": "row"}, "activation_scale is 'row'"),
        ({"activations": "fp8", "format": "nf4"}, "cannot hold the values of nf4"),
        ({"activations": "fp8"}, "is dense, so activations needs a format"),
    ],
)
def test_bad_arguments_are_named(tmp_path, keywords, message):
    tiny.build().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        pm.load(tmp_path, "cpu", **keywords)
