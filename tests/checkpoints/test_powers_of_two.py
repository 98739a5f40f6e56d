"""Scales of activations that are powers of two follow the rule of the checkpoint's producer."""

import io

import pytest
import torch
import transformers

import packmul as pm
from packmul.formats import Activations
from tests.block_scaled import E2M1, E4M3
from tests.checkpoints import folders
from tests.checkpoints.folders import normal, write
from tests.checkpoints.test_exports import auto_round, quark
from tests.models import tiny
from tests.models.test_load import assert_same_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

K = 128
ONES = torch.full((K, K // 32), 127, dtype=torch.uint8)
EYE_FP8 = torch.eye(K).to(E4M3)
EYE_FP4 = (torch.eye(K)[:, 0::2] * 2 + torch.eye(K)[:, 1::2] * 32).byte()


def from_auto_round(bits, kind):
    codes = {"a.weight": EYE_FP8} if bits == 8 else {"a.weight_packed": EYE_FP4}
    settings = auto_round("mx_fp", bits, 32, bits=bits, data_type=kind, group_size=32)
    return settings, codes | {"a.weight_scale": ONES}


def from_quark(bits, mode):
    spec = {"dtype": "fp4" if bits == 4 else "fp8_e4m3", "qscheme": "per_group", "group_size": 32}
    spec |= {"scale_format": "e8m0", "ch_axis": -1}
    inputs = spec | {"is_dynamic": True, "scale_calculation_mode": mode}
    return quark(spec, inputs), {
        "a.weight": EYE_FP4 if bits == 4 else EYE_FP8,
        "a.weight_scale": ONES,
    }


def from_deepseek():
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    return settings, {"a.weight": EYE_FP8, "a.weight_scale_inv": torch.ones(1, 1)}


def nearest(size, mantissa_bits):
    """Rounds to so many bits, with ties going up."""
    step = 2 ** (size.log2().floor() - mantissa_bits)
    return (size / step + 0.5).floor() * step


@pytest.mark.parametrize(
    ("checkpoint", "bits", "block", "exponent"),
    [
        (from_auto_round(4, "mx_fp"), 4, 32, lambda amax: amax.log2().floor() - 2),
        (from_auto_round(8, "mx_fp"), 8, 32, lambda amax: amax.log2().floor() - 8),
        (from_auto_round(4, "mx_fp_rceil"), 4, 32, lambda amax: (amax / 6).log2().ceil()),
        (from_quark(4, None), 4, 32, lambda amax: nearest(amax, 1).log2().floor() - 2),
        (from_quark(8, "even"), 8, 32, lambda amax: nearest(amax, 3).log2().floor() - 8),
        (from_quark(4, "floor"), 4, 32, lambda amax: amax.log2().floor() - 2),
        (from_quark(4, "ceil"), 4, 32, lambda amax: amax.log2().ceil() - 2),
        (from_deepseek(), 8, 128, lambda amax: (amax / 448).log2().ceil()),
    ],
)
def test_an_identity_returns_x_as_its_producer_rounds_it(
    tmp_path, target, checkpoint, bits, block, exponent
):
    (w,) = pm.load_weights(write(tmp_path, *checkpoint), target.device).values()
    # Every mantissa of bfloat16 is the largest of some block.
    sizes = 1 + torch.arange(128).flip(0) / 128
    blocks = (normal(128, block).tanh() * 0.99).index_fill(1, torch.tensor(3), 1) * sizes[:, None]
    blocks = blocks.bfloat16()[:32] if block == 128 else blocks.bfloat16()
    scales = 2 ** exponent(blocks.double().abs().amax(1, keepdim=True))
    steps = blocks / scales
    if bits == 8:
        codes = steps.clamp(-448, 448).to(E4M3).double()
    else:
        even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]
        codes = even_first[(steps.abs()[..., None] - even_first).abs().argmin(-1)] * steps.sign()
    y = pm.linear(blocks.view(-1, K).to(target.device), w, out_dtype=torch.float32)
    assert y.cpu().double().equal((codes * scales).view(-1, K))


def test_the_caller_may_choose_our_usual_rule(tmp_path):
    for name, checkpoint in (("fp8", from_deepseek()), ("mxfp4", from_auto_round(4, "mx_fp"))):
        options = {"activations": name, "activation_scale": "group"}
        (w,) = pm.load_weights(write(tmp_path, *checkpoint), **options).values()
        assert w._layout.scheme.activations == Activations.named(name, "group")


def test_the_rule_is_kept_in_a_file_and_under_the_compiler(tmp_path):
    (w,) = pm.load_weights(write(tmp_path, *from_auto_round(4, "mx_fp"))).values()
    x, file = torch.full((1, K), 7.0, dtype=torch.bfloat16), io.BytesIO()
    torch.save(w, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(pm.Linear(again), backend="aot_eager", fullgraph=True)
    assert pm.linear(x, again).eq(6).all()  # rounding the scale up would give 8
    assert compiled(x).eq(6).all()


def save_as_first_release(folder):
    """packmul 0.1.0 wrote MXFP4 activations so, and rounded their scales up."""
    model = tiny.build(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    pm.save(pm.quantize_model(model, "mxfp4"), folder)
    groups = folders.settings_of(folder)["config_groups"]
    groups["group_0"]["input_activations"] = {
        "num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32,
        "dynamic": True, "scale_dtype": "torch.uint8",
    }  # fmt: skip
    folders.edit_settings(folder, config_groups=groups, version="0.21.0")
    return pm.load(folder, "cpu")


def test_our_rule_for_mxfp4_is_saved_in_our_own_format_and_read_from_older_folders(tmp_path):
    model = tiny.build(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    pm.save(pm.quantize_model(model, "mxfp4", activations="mxfp4"), tmp_path / "new")
    assert folders.settings_of(tmp_path / "new")["quant_method"] == "packmul"
    assert_same_model(pm.load(tmp_path / "new", "cpu"), model)
    assert_same_model(save_as_first_release(tmp_path / "old"), model)


def test_mxfp4_from_compressed_tensors_rounds_as_that_library_does(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = save_as_first_release(tmp_path / "ours")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    theirs.config.save_pretrained(tmp_path / "ours")  # as the library writes it
    tiny.logits(theirs)  # which decompresses it
    loaded = pm.load(tmp_path / "ours", "cpu")
    path, x = "model.layers.0.mlp.down_proj", normal(1, 8, 256)
    found = theirs.get_submodule(path).float()(x)
    torch.testing.assert_close(loaded.get_submodule(path)(x), found, rtol=0, atol=1e-5)
    assert not model.get_submodule(path)(x).allclose(found, atol=1e-3)

    pm.save(loaded, tmp_path / "again")
    assert folders.settings_of(tmp_path / "again")["quant_method"] == "packmul"  # as vLLM rounds up
    assert_same_model(pm.load(tmp_path / "again", "cpu"), loaded)


def test_a_rule_that_compressed_tensors_lacks_is_saved_in_our_own_format(tmp_path):
    model = tiny.build(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    (w,) = pm.load_weights(write(tmp_path, *from_deepseek())).values()
    model.model.layers[0].mlp.down_proj = pm.Linear(w)
    pm.save(model, tmp_path / "saved")
    assert folders.settings_of(tmp_path / "saved")["quant_method"] == "packmul"
    assert_same_model(pm.load(tmp_path / "saved", "cpu"), model)
