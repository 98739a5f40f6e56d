"""Registration, and which layers we take."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import make_dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.models.adapters import as_embedding_model
from vllm.model_inspection import collect_layer_backends
from vllm.platforms import PlatformEnum
from vllm.preload.protocol import UnsupportedQuantForIPCError, check_ipc_quant_support
from vllm.scalar_type import scalar_types

from packmul.integrations import vllm as plugin
from packmul.integrations.vllm import internals, kernels, register, registries
from tests.integrations.vllm import engine, folders
from tests.integrations.vllm.schemes import SCHEMES, gptq

INT4 = linear.MPLinearLayerConfig(
    (256, 64), (256, 64), scalar_types.uint4b8, torch.bfloat16, 128, False
)


@pytest.fixture
def configure(tmp_path):
    def configure(scheme, changes=None, **arguments):
        scheme._replace(settings=scheme.settings | (changes or {})).write(
            tmp_path, {"a": (128, 256)}
        )
        return engine.configure(tmp_path, **arguments)

    return configure


def test_it_is_first_once_however_often_it_registers():
    register()
    for kind, kernel in registries.KERNELS.items():
        candidates = internals.CANDIDATES[kind][PlatformEnum.CUDA]
        assert (candidates.index(kernel), candidates.count(kernel)) == (0, 1)


def test_when_it_is_off_it_only_offers_its_own_method():
    script = """
import sys
from vllm import envs, plugins
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
plugins.load_general_plugins()
assert [name for name in QUANTIZATION_METHODS if "packmul" in name] == ["packmul"]
assert "packmul.integrations.vllm.internals" not in sys.modules
assert "PACKMUL_VLLM" not in envs.compile_factors()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PACKMUL_VLLM": ""}, check=True
    )


@pytest.fixture
def joins(monkeypatch):
    """Registers as a new process would on vLLM 9.0, and says whether the hooks were installed."""

    def joins():
        with mock.patch.object(registries, "join") as join:
            register()
        return join.called

    monkeypatch.setattr(plugin.metadata, "version", lambda name: "9.0.0")
    for name in ("obstacle", "_join"):
        monkeypatch.setattr(plugin, name, functools.cache(getattr(plugin, name).__wrapped__))
    return joins


def test_an_untested_release_with_the_same_hooks_is_served(joins, logged):
    assert joins()
    assert "Version 9.0.0 has the same hooks" in logged[0]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (RoutedExperts, "_get_quant_method", lambda self, prefix: None),
        (linear.LinearKernel, "apply_weights", None),
        (linear, "MPLinearLayerConfig", make_dataclass("Config", ["rotation"])),
    ],
)
def test_one_that_has_changed_a_hook_keeps_its_layers(owner, name, value, joins, logged):
    with mock.patch.object(owner, name, value):
        assert not joins()
    assert name in logged[0]
    assert logged[0].endswith("It leaves all layers to vLLM.")


def test_so_does_one_that_has_renamed_an_attribute(joins, logged, monkeypatch):
    read = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda *a: read(*a).replace("is_mla_kv_b_proj", "new"))
    assert not joins()
    assert "what it needs: is_mla_kv_b_proj. " in logged[0]


def test_the_check_has_every_attribute_whose_absence_we_would_not_notice():
    source = "".join(path.read_text() for path in Path(plugin.__file__).parent.glob("*.py"))
    optional = {*re.findall(r'(?:has|get)attr\([\w.]+, "(\w+)"', source)}
    checked = {*" ".join(internals._ATTRIBUTES.values()).split()}
    assert optional - checked == {"quant_method", "quantization_config"}  # which are documented


def test_so_does_one_that_has_moved_a_module(joins, logged, monkeypatch):
    for name in ("registries", "internals"):
        monkeypatch.delitem(sys.modules, f"{plugin.__name__}.{name}")
        monkeypatch.delattr(plugin, name)
    monkeypatch.setitem(sys.modules, "vllm.scalar_type", None)
    assert not joins()
    assert "vllm.scalar_type" in logged[0]


def test_only_one_file_imports_private_names():
    public = {"vllm.model_executor.layers.quantization", QuantizationConfig.__module__}
    for path in Path(plugin.__file__).parent.glob("*.py"):
        modules = set(re.findall(r"^\s*(?:from|import) (vllm\S*)", path.read_text(), re.M))
        assert modules <= public or path.name == "internals.py"


def test_vllms_own_switches_still_choose(configure, monkeypatch):
    def choice(sm=90, **arguments):
        config = configure(SCHEMES["w4"], **arguments)
        with set_current_vllm_config(config), engine.choosing_for(sm):
            return linear.choose_mp_linear_kernel(INT4)

    assert choice() is choice(sm=80) is kernels.PackmulIntKernel
    assert choice(sm=75) is choice(linear_backend="marlin") is linear.MarlinLinearKernel
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "PackmulIntKernel")
    assert choice(sm=80) is linear.MarlinLinearKernel


def block_fp8(size):
    weights = keys.create_fp8_quant_key(True, keys.GroupShape(size, size))
    inputs = keys.create_fp8_quant_key(False, keys.GroupShape(1, size))
    return linear.Fp8LinearLayerConfig(weights, inputs, (256, 256), *[torch.bfloat16] * 2)


@pytest.mark.parametrize(
    ("kernel", "layer", "reason"),
    [
        ("Int", replace(INT4, group_size=8), "group_size is 8"),
        ("Int", replace(INT4, partition_weight_shape=(64, 64)), "that divides 64"),
        ("Int", replace(INT4, act_type=torch.int8), "the activations are torch.int8"),
        ("Int", replace(INT4, weight_type=scalar_types.int4), "stored with a bias"),
        ("Int", replace(INT4, weight_type=scalar_types.float4_e2m1f), "must be integers"),
        ("Int8", linear.Int8LinearLayerConfig(False, True, False), "have zero points"),
        ("Fp8Block", block_fp8(64), "groups of 64"),
        ("Fp8A16", block_fp8(8), "8 wide"),
    ],
)
def test_it_says_why_it_declines(configure, kernel, layer, reason):
    with set_current_vllm_config(configure(SCHEMES["w4"])):
        accepted, found = getattr(kernels, f"Packmul{kernel}Kernel").can_implement(layer)
    assert not accepted
    assert reason in found


def test_it_leaves_other_methods_and_float32_alone(configure):
    with set_current_vllm_config(configure(SCHEMES["awq"])):
        _, reason = kernels.PackmulFp8BlockKernel.can_implement(block_fp8(128))
    assert "quantization is auto_awq" in reason
    with set_current_vllm_config(configure(SCHEMES["w4"], dtype="float32")):
        assert "torch.float32" in kernels.PackmulIntKernel.can_implement(INT4)[1]


def test_layers_that_vllm_quantizes_anew_stay_with_it(tmp_path, logged):
    folder = folders.quantized(tmp_path, "modelopt-nvfp4", "Qwen3")
    model = engine.build(folder, quantization_config={"linear": "fp8_per_tensor"})
    layer = model.model.layers[0].mlp.down_proj
    assert layer.quant_method.requantization_source is not None
    assert not type(engine.kernel_of(layer)).__name__.startswith("Packmul")
    assert any("--quantization-config" in line for line in logged)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cpu_offload_gb": 1}, "it offloads weights"),
        ({"offload_group_size": 2}, "it offloads weights"),
        ({"load_format": "ipc_cache"}, "shared with another engine"),
        ({"load_format": "sharded_state"}, "shared with another engine"),
    ],
)
def test_weights_that_vllm_moves_about_stay_with_it(options, reason, tmp_path, logged):
    model = engine.build(folders.quantized(tmp_path, "w4", "Qwen2Moe"), **options)
    assert "Packmul" not in repr(collect_layer_backends(model))
    assert sorted(line.split()[0] for line in logged if reason in line) == [
        "PackmulExperts",
        "PackmulIntKernel",
    ]


@pytest.mark.parametrize("name", ["plain-fp8-block", "modelopt-nvfp4-a16"])
def test_the_weight_cache_takes_only_vllms_kernels(name, tmp_path):
    folder = folders.quantized(tmp_path, name, "Qwen3")
    check_ipc_quant_support(engine.build(folder, load_format="ipc_cache"))
    with pytest.raises(UnsupportedQuantForIPCError, match="gate_up_proj"):
        check_ipc_quant_support(engine.build(folder))  # as the cache's own process builds it


def test_packed_weights_are_not_saved_as_a_state(tmp_path):
    model = engine.Served(folders.quantized(tmp_path / "model", "w4", "Qwen3")).model
    (state := tmp_path / "state").mkdir()
    with pytest.raises(NotImplementedError, match="no engine could load them"):
        ShardedStateLoader.save_model(model, str(state))
    assert not [*state.iterdir()]
    ShardedStateLoader.save_model(torch.nn.LayerNorm(4), str(state))
    assert load_file(next(state.iterdir()))["weight"].tolist() == [1] * 4


@pytest.mark.parametrize(("family", "is_ours"), [("deepseek_v4", False), ("qwen3_5", True)])
def test_a_model_with_its_own_kernels_keeps_them_when_converted(family, is_ours, configure):
    config = configure(SCHEMES["w4"])
    kind = type("Model", (torch.nn.Module,), {"__module__": f"vllm.models.{family}.nvidia.model"})
    for model in (kind, as_embedding_model(kind)):
        with (
            set_current_vllm_config(config),
            mock.patch.object(internals.loading, "get_model_cls", return_value=model),
        ):
            assert kernels.PackmulIntKernel.can_implement(INT4)[0] == is_ours


def test_our_gptq_method_takes_only_what_vllm_refuses(configure):
    def method(scheme, **arguments):
        return configure(scheme, **arguments).model_config.quantization

    assert method(gptq("", 4)) == method(gptq("", 8, -1, desc_act=True)) == "auto_gptq"
    assert method(gptq("", 4, desc_act=True), quantization="gptq_marlin") == "packmul_gptq"
    assert method(gptq("", 4), quantization="packmul_gptq") == "packmul_gptq"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 5}, "bits is 5"),
        ({"group_size": 24}, "group_size is 24"),
        ({"dynamic": {"+:a": {"bits": 6}}}, "bits is 6"),
        ({"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ({"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
    ],
)
def test_gptq_that_we_cannot_read(configure, changes, message):
    with pytest.raises(ValueError, match=message):
        configure(SCHEMES["gptq-4-order"], changes)


def test_experts_with_act_order_are_refused(configure):
    experts = RoutedExperts.__new__(RoutedExperts)
    with pytest.raises(NotImplementedError, match=r"mlp\.experts holds experts"):
        configure(SCHEMES["gptq-4-order"]).quant_config.get_quant_method(experts, "mlp.experts")


@pytest.mark.parametrize(
    ("name", "on_hopper"),
    [
        *((name, True) for name in ("w4", "gptq-8-channel", "fp8-a16", "mxfp8", "nvfp4-a16")),
        *((name, False) for name in ("w4-fp8", "fp8-static", "modelopt-fp8", "mxfp4-a16")),
        *((name, True) for name in ("int8", "fp8", "fp8-block", "plain-fp8-block")),
    ],
)
def test_on_hopper_it_leaves_vllm_what_is_faster_there(
    name, on_hopper, tmp_path, monkeypatch, logged
):
    monkeypatch.setenv("PACKMUL_VLLM", "1")
    model = engine.build(folders.quantized(tmp_path, name, "Qwen3"))
    kernel = engine.kernel_of(model.model.layers[0].mlp.down_proj)
    assert type(kernel).__name__.startswith("Packmul") == on_hopper
    assert any("slower on long prompts" in line for line in logged) != on_hopper
