"""What AutoRound, Quark, ModelOpt and others export, built here from the layouts' definitions."""

import pytest
import torch

import packmul as pm
from packmul.checkpoints.exporting import traits_of
from tests.checkpoints import folders
from tests.checkpoints.folders import assert_equal, integers, normal, write
from tests.checkpoints.test_activations import GROUP, MX, NV_STATIC, STATIC, TOKEN, activations_of
from tests.checkpoints.test_layouts import words

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N, K = 32, 256
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NIBBLES, FP8 = integers(16, N, K), normal(N, K, dtype=torch.float8_e4m3fn)
PAIRS, FP4 = NIBBLES[:, ::2] + 16 * NIBBLES[:, 1::2], E2M1[NIBBLES.long()]
INT8 = integers(256, N, K).view(torch.int8)
EXPONENTS = integers(9, N, K // 32) + 118
POWERS = 2.0 ** (EXPONENTS.float() - 127)
E4M3 = (normal(N, K // 16).abs() + 0.1).to(torch.float8_e4m3fn)
ROWS, BLOCKS, QUARTER = normal(N, 1).abs(), normal(1, 2).abs(), torch.tensor(0.25)
X_SCALE = {"input_scale": QUARTER}


def scaled(values, scales, width=None):
    """Spreads the scales evenly over the rows, and over the columns unless `width` is given."""
    scales = torch.atleast_2d(scales.float())
    spread = scales.repeat_interleave(width or values.shape[1] // scales.shape[1], 1)
    return values.float() * spread[:, : values.shape[1]]


def layer(tensors, name="a"):
    return {f"{name}.{part}": tensor.clone() for part, tensor in tensors.items()}


def check(folder, settings, tensors, expected, activations=None):
    weights = pm.load_weights(write(folder, settings, layer(tensors)))
    assert list(weights) == ["a.weight"]
    assert_equal(weights["a.weight"], expected)
    assert activations_of(folder) == activations


def in_awqs_order(fields):
    return words(fields.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def gptq_layer(bits, width, less):
    codes, zeros = integers(1 << bits, N, K), integers((1 << bits) - 1, K // width, N, seed=1) + 1
    scales = normal(K // width, N, dtype=torch.float16)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros - less, bits)}
    values = codes.float() - zeros.T.repeat_interleave(width, 1)
    return tensors | {"scales": scales}, scaled(values, scales.T)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    ("label", "less"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, 1),
        ({"packing_format": "auto_round"}, 0),
        ({"packing_format": "auto_round:gptqmodel"}, 0),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, 1),
    ],
)
def test_auto_rounds_packing_tells_what_its_zero_points_are(tmp_path, bits, label, less):
    check(tmp_path, AUTO_ROUND | label | {"bits": bits}, *gptq_layer(bits, 32, less))


def test_auto_round_in_awqs_layout(tmp_path):
    zeros, scales = integers(16, 8, N, seed=1), normal(8, N, dtype=torch.float16)
    tensors = {"qweight": in_awqs_order(NIBBLES.T), "qzeros": in_awqs_order(zeros)}
    expected = scaled(NIBBLES.float() - zeros.T.repeat_interleave(32, 1), scales.T)
    settings = AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}
    check(tmp_path, settings, tensors | {"scales": scales}, expected)


def test_auto_round_takes_a_modules_own_entry_before_a_pattern(tmp_path):
    extra = {"up": {"bits": 2}, "m.up": {"bits": 8, "group_size": -1}, "m.gate": {"bits": 16}}
    shapes = {"m.up": (8, K), "n.up": (2, 32), "m.gate_proj": (4, 32)}
    extra["model.language_model.layers.0.up"] = {"bits": 3}
    shapes["language_model.model.layers.0.up"] = 3, 32
    layers = {name: gptq_layer(*shape, 1) for name, shape in shapes.items()}
    tensors = {k: v for name, (own, _) in layers.items() for k, v in layer(own, name).items()}
    tensors["m.gate.weight"] = normal(4, K)
    weights = pm.load_weights(write(tmp_path, AUTO_ROUND | {"extra_config": extra}, tensors))
    for name, (_, expected) in layers.items():
        assert_equal(weights[f"{name}.weight"], expected)


def auto_round(kind, bits, size, /, **activations):
    own = {"data_type": kind, "bits": bits, "group_size": size}
    own |= {f"act_{key}": value for key, value in activations.items()}
    return AUTO_ROUND | own | {"packing_format": "auto_round:llm_compressor"}


def quark(weight, inputs=None, **more):
    layers = {"global_quant_config": {"weight": weight, "input_tensors": inputs}}
    return {"quant_method": "quark"} | layers | more


def spec(dtype, span, **more):
    return {"dtype": dtype, "qscheme": f"per_{span}"} | more


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


MX_SPEC = {"group_size": 32, "scale_format": "e8m0"}
SCALE_STEP = spec("fp8_e4m3", "tensor", is_scale_quant=True)
MXFP4 = {"weight": PAIRS, "weight_scale": EXPONENTS}, scaled(FP4, POWERS)
MXFP8 = {"weight": FP8, "weight_scale": EXPONENTS}, scaled(FP8, POWERS)
BY_ROW = {"weight": FP8, "weight_scale": ROWS.flatten()}, scaled(FP8, ROWS)
BY_BLOCK = {"weight": FP8, "weight_scale": BLOCKS}, scaled(FP8, BLOCKS)
NVFP4 = {"weight": PAIRS, "weight_scale": E4M3, "weight_scale_2": QUARTER}, scaled(FP4, E4M3) / 4
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LAYOUTS = {
    "auto-round mxfp4": (
        auto_round("mx_fp", 4, 32, bits=4, data_type="mx_fp_rceil", group_size=32),
        {"weight_packed": PAIRS, "weight_scale": EXPONENTS}, MXFP4[1], f"mxfp4 {MX}",
    ),
    "auto-round mxfp8": (auto_round("mx_fp", 8, 32), *MXFP8, None),
    "auto-round nvfp4": (
        auto_round("nv_fp", 4, 16, bits=4, data_type="nv_fp4_with_static_gs", group_size=16),
        {"weight_packed": PAIRS, "weight_scale": E4M3, "weight_global_scale": 1 / QUARTER}
        | {"input_global_scale": 1 / QUARTER},
        NVFP4[1], NV_STATIC,
    ),
    "auto-round static fp8": (
        auto_round("fp", 8, -1, bits=8, data_type="fp", dynamic=False),
        BY_ROW[0] | X_SCALE, BY_ROW[1], f"fp8 {STATIC}",
    ),
    "auto-round fp8 in groups": (
        auto_round("fp", 8, 32), {"weight": FP8, "weight_scale": POWERS.flatten()}, MXFP8[1], None,
    ),
    "auto-round block fp8": (
        auto_round("fp", 8, [128, 128], bits=8, data_type="fp", group_size=128),
        {"weight": FP8, "weight_scale_inv": BLOCKS}, BY_BLOCK[1], f"fp8 {GROUP}",
    ),
    "quark fp8": (
        quark(spec("fp8_e4m3", "tensor"), spec("fp8_e4m3", "tensor")),
        {"weight": FP8, "weight_scale": QUARTER} | X_SCALE, FP8.float() / 4, f"fp8 {STATIC}",
    ),
    "quark fp8 by row": (
        quark(spec("fp8_e4m3", "channel"), spec("fp8_e4m3", "channel", is_dynamic=True, ch_axis=1)),
        *BY_ROW, f"fp8 {TOKEN}",
    ),
    "quark block fp8": (quark(spec("fp8_e4m3", "block", block_size=[128, 128])), *BY_BLOCK, None),
    "quark mxfp4": (
        quark(spec("fp4", "group", **MX_SPEC), spec("fp4", "group", is_dynamic=True, **MX_SPEC)),
        *MXFP4, f"mxfp4 {MX} (a power of two, by even)",
    ),
    "quark mxfp8 by a pattern": (
        quark(None, layer_quant_config={"[ab]*": {"weight": spec("fp8_e4m3", "group", **MX_SPEC)}}),
        *MXFP8, None,
    ),
    "quark nvfp4": (
        quark(
            [spec("fp4", "group", group_size=16), SCALE_STEP],
            [spec("fp4", "group", group_size=16, is_dynamic=True), SCALE_STEP],
        ),
        NVFP4[0] | {"input_scale_2": QUARTER}, NVFP4[1], NV_STATIC,
    ),
    "quark int4 of fp8": (
        quark([spec("fp8_e4m3", "tensor"), spec("int4", "channel")]),
        {"weight": in_awqs_order(NIBBLES ^ 8), "weight_scale": QUARTER}
        | {"weight_scale_2": ROWS.flatten(), "weight_zero_point_2": torch.zeros(N // 8).int()},
        (NIBBLES - 8.0) * ROWS / 4, None,
    ),
    "modelopt mxfp8": (modelopt("MXFP8"), *MXFP8, f"mxfp8 {MX}"),
    "modelopt mxfp4": (modelopt("W4A8_MXFP4_FP8"), MXFP4[0] | X_SCALE, MXFP4[1], f"fp8 {STATIC}"),
    "modelopt block fp8": (
        modelopt("fp8_pb_wo"), {"weight": FP8, "weight_scale": BLOCKS.view(1, 1, 2, 1)},
        BY_BLOCK[1], None,
    ),
    "modelopt int8": (
        modelopt("W8A16"), {"weight": INT8, "weight_scale": ROWS.flatten()}, INT8 * ROWS, None,
    ),
    "mxfp8": (
        {"quant_method": "mxfp8"}, {"weight": FP8, "weight_scale_inv": EXPONENTS}, MXFP8[1],
        f"mxfp8 {MX}",
    ),
    "deepseek": (DEEPSEEK, {"weight": FP8, "scale": BLOCKS}, BY_BLOCK[1], f"fp8 {GROUP}"),
    **{
        f"deepseek fp4 as {dtype}": (
            DEEPSEEK | {"expert_dtype": "fp4"},
            {"weight": PAIRS.view(dtype), "scale": EXPONENTS.view(torch.float8_e8m0fnu)},
            MXFP4[1], f"fp8 {GROUP}",
        )
        for dtype in (torch.int8, torch.float4_e2m1fn_x2)
    },
    "an embedding beside blocks": (
        DEEPSEEK | {"modules_to_convert": ["a"]}, {"weight": FP8, "weight_scale": QUARTER},
        FP8.float() / 4, f"fp8 {GROUP}",
    ),
    "mistral": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"weight": FP8, "qscale_weight": QUARTER, "qscale_act": QUARTER}, FP8.float() / 4,
        f"fp8 {STATIC}",
    ),
    "bitsandbytes": (
        {"load_in_8bit": True, "llm_int8_threshold": 0.0},
        {"weight": INT8, "SCB": ROWS.flatten(), "weight_format": torch.tensor(0).byte()},
        INT8 * (ROWS / 127), f"int8 {TOKEN}",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_values_and_activations(tmp_path, name):
    check(tmp_path, *LAYOUTS[name])


@pytest.mark.parametrize("method", ["reorder", "order"])
@pytest.mark.parametrize("span", ["group", "channel", "tensor"])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
def test_quarks_integers(tmp_path, dtype, span, method):
    bits, shape = int(dtype[-1]), {"group": (N, 4), "channel": (N, 1), "tensor": (1, 1)}[span]
    lowest = -(1 << bits - 1) if dtype.startswith("int") else 0
    values = integers(1 << bits, N, K).int() + lowest
    zeros, scales = integers(1 << bits, *shape, seed=1).int() + lowest, normal(*shape)

    def stored(matrix):
        if bits == 8:
            return matrix.to(getattr(torch, dtype))
        return in_awqs_order(matrix & 15) if method == "reorder" else words(matrix & 15, 4)

    if span == "group":
        parts = stored(values.T), scales.T, stored(zeros.T)
    elif span == "channel":
        parts = stored(values), scales[:, 0], stored(zeros.T)[0]
    else:
        parts = stored(values), scales[0, 0], (zeros if bits == 4 else stored(zeros))[0, 0]
    tensors = dict(zip(("weight", "weight_scale", "weight_zero_point"), parts, strict=True))
    weight = spec(dtype, span, group_size=64, symmetric=False)
    expected = scaled(values - zeros.repeat_interleave(K // shape[1], 1), scales)
    check(tmp_path, quark(weight, export={"pack_method": method}), tensors, expected)


@pytest.mark.parametrize("named", ["m.experts", "m.experts.0.up", "another.name"])
def test_modelopts_mixed_precision_gives_each_layer_its_algorithm(tmp_path, named):
    layers = {"a": {"quant_algo": "FP8"}, named: {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    tensors = layer({"weight": FP8, "weight_scale": QUARTER} | X_SCALE)
    tensors |= layer(NVFP4[0], "m.experts.0.up")
    write(tmp_path, modelopt("MIXED_PRECISION") | {"quantized_layers": layers}, tensors)
    weights = pm.load_weights(tmp_path)
    assert_equal(weights["a.weight"], FP8.float() / 4)
    assert_equal(weights["m.experts.0.up.weight"], NVFP4[1])
    assert f"fp8 activations {STATIC}" in repr(weights["a.weight"])
    assert "activations" not in repr(weights["m.experts.0.up.weight"])


def test_a_norms_scale_is_no_weights(tmp_path):
    own = {"norm.scale": torch.ones(4), "router.scale": torch.ones(4), "router.weight": ROWS}
    weights = pm.load_weights(write(tmp_path, DEEPSEEK, own))
    assert all(weights[name].equal(tensor) for name, tensor in own.items())


@pytest.mark.parametrize(
    ("settings", "tensors", "expected", "activations", "warning"),
    [
        (
            {"load_in_8bit": True, "llm_int8_threshold": 6.0},
            *LAYOUTS["bitsandbytes"][1:3],
            None,
            "stay in 16 bits",
        ),
        (
            quark(spec("fp8_e4m3", "channel"), spec("int4", "tensor", is_dynamic=True)),
            *BY_ROW,
            None,
            "stay in 16 bits",
        ),
    ],
)
def test_rounding_that_is_left_out_gives_a_warning(
    tmp_path, settings, tensors, expected, activations, warning
):
    with pytest.warns(UserWarning, match=warning):
        check(tmp_path, settings, tensors, expected, activations)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("auto-round mxfp4", {"data_type": "mx_int"}, 'data_type is "mx_int"'),
        ("auto-round nvfp4", {"data_type": "nvfp4_v2"}, 'data_type is "nvfp4_v2"'),
        ("auto-round mxfp8", {"packing_format": "auto_round:fake"}, "packing_format is"),
        ("quark fp8", {"export": {"weight_format": "fake_quantized"}}, "export.weight_format is"),
        ("quark fp8", {"algo_config": [{"name": "rotation", "r4": True}]}, r"\[0\].r4 is true"),
        ("quark fp8", {"algo_config": {"name": "quarot"}}, "does not rotate"),
        ("quark fp8", quark(spec("fp6_e3m2", "group")), 'weight.dtype is "fp6_e3m2"'),
        ("quark fp8", quark(spec("fp8_e4m3", "channel", ch_axis=1)), "ch_axis is 1"),
        ("quark fp8", quark([spec("int8", "channel"), spec("int4", "group")]), "in steps"),
        ("quark fp8", {"global_quant_config": {"bias": spec("int8", "tensor")}}, "bias is"),
        (
            "modelopt int8",
            modelopt("MIXED_PRECISION") | {"quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}},
            'quantized_layers.a.quant_algo is "NVFP4_SVD"',
        ),
        ("bitsandbytes", {"llm_int8_has_fp16_weight": True}, "llm_int8_has_fp16_weight is true"),
    ],
)
def test_a_refusal_names_the_file_the_feature_and_the_way_out(tmp_path, name, changes, message):
    settings, tensors, *_ = LAYOUTS[name]
    write(tmp_path, settings | changes, layer(tensors))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}.* its dense original"):
        pm.load_weights(tmp_path)


def test_bitsandbytes_tiled_layouts_are_refused(tmp_path):
    settings, tensors, *_ = LAYOUTS["bitsandbytes"]
    write(tmp_path, settings, layer(tensors))
    folders.edit_tensors(tmp_path, {"a.weight_format": torch.tensor(2).byte()})
    with pytest.raises(ValueError, match=r"a\.weight_format in .* tiled layout"):
        pm.load_weights(tmp_path)


@pytest.mark.parametrize(("given", "bound"), [({"activation_scale_ub": 896}, 896), ({}, 1200)])
def test_fbgemm_clips_activations_at_its_bound(tmp_path, given, bound):
    tensors = {"weight": FP8, "weight_scale": ROWS, "input_scale_ub": torch.ones(1)}
    folder = write(tmp_path, {"quant_method": "fbgemm_fp8"} | given, layer(tensors))
    w, x = pm.load_weights(folder)["a.weight"], torch.zeros(2, K)
    x[:, 0] = torch.tensor([-5000, 448])
    expected = torch.tensor([[-bound], [448]]) * BY_ROW[1][:, 0]
    stored = pm.Linear(w).state_dict()
    (twin := pm.Linear(pm.pack(**w.unpack()))).load_state_dict(stored)
    for y in pm.linear(x, w), twin(x):
        torch.testing.assert_close(y, expected.float())
    assert traits_of(w) is None  # compressed-tensors would not clip


@pytest.mark.parametrize("bound", [0, -1.0, "1200", True, 1e39])
def test_fbgemms_bound_must_be_a_positive_number(tmp_path, bound):
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": bound}
    write(tmp_path, settings, layer({"weight": FP8, "weight_scale": ROWS}))
    with pytest.raises(ValueError, match=r"activation_scale_ub is .*a positive number"):
        pm.load_weights(tmp_path)
