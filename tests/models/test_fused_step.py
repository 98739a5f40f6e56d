"""The fused step is as close to a float32 reference as the model's own layers, in few launches."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.models.engine import launching
from packmul.models.engine.stepping import Stepper
from packmul.models.families import FAMILIES
from tests.models import tiny

IDS = torch.randint(64, (2, 10), generator=torch.Generator().manual_seed(0))
FUSED = [name for name, family in FAMILIES.items() if family.layer]
_SETTINGS = {
    **{name: {"sliding_window": 4} for name in ("Mistral", "Ministral", "Mixtral")},
    "Gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "Gemma3": {
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "attn_logit_softcapping": 1.0,
    },
    "GptOss": {"sliding_window": 4, "num_experts": 4, "num_local_experts": 4},
    "Granite": {
        "residual_multiplier": 0.3,
        "embedding_multiplier": 3,
        "logits_scaling": 2,
        "attention_multiplier": 0.1,
    },
    "Llama": {"sliding_window": 4},  # which it ignores
    "Qwen3": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "Qwen3Moe": {"num_experts": 4, "num_local_experts": 4},
    "SmolLM3": {"no_rope_layers": [1, 0]},
}

one_architecture = pytest.mark.parametrize(
    "kernel_target",
    [pytest.param("sim-sm90", marks=pytest.mark.sim), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


@torch.no_grad()
def build(family, dtype=torch.float16, **settings):
    sizes = {"num_hidden_layers": 2, "initializer_range": 0.1, "hidden_size": 128}
    model = tiny.family(family, **sizes | _SETTINGS.get(family, {}) | settings)
    model.set_attn_implementation("eager")  # which every family's rules are written for
    generator = torch.Generator().manual_seed(1)
    for values in model.parameters():
        if values.dim() == 1:  # gains, biases and sinks
            values += 0.3 * torch.randn(len(values), generator=generator, device="cpu").to(
                values.device
            )
    return model.to(dtype).requires_grad_(False)


def decisive_ids(reference):
    """Returns two rows in which no rounding decides between experts, whose results differ much."""
    routers = [m for m in reference.modules() if type(m).__name__.endswith("TopKRouter")]
    if not (routers := [each for each in routers if each.top_k < len(each.weight)]):
        return IDS
    ids, margins = torch.randint(64, (200, 10), generator=torch.Generator().manual_seed(0)), []

    def note(router, _, results):
        last, following = results[0].topk(router.top_k + 1).values.T[-2:]
        margins.append((last - following).view(ids.shape).cpu())

    hooks = [each.register_forward_hook(note) for each in routers]
    reference(ids.to(reference.device))
    for hook in hooks:
        hook.remove()
    return ids[torch.cat(margins, 1).amin(1).topk(2).indices]


@torch.no_grad()
def assert_as_close(model, reference, steps=1, ids=None):
    """The step follows a prompt of the reference's. Without a GPU, a copy of that in the model's
    dtype stands for the unfused model, so that the simulator runs nothing but the step."""
    ids = decisive_ids(reference) if ids is None else ids
    prompt, dtype, given = ids.shape[1] - steps, model.dtype, ids.to(reference.device)
    (exact := Stepper(reference, len(ids), 2 * ids.shape[1])).prefill(given[:, :prompt])
    (stepper := Stepper(model, len(ids), 2 * ids.shape[1])).write(exact.read(prompt))
    tokens = ids.T[prompt:].contiguous().to(model.device)
    fused = torch.stack([stepper.step(each) for each in tokens], 1)
    wanted = reference(given).logits[:, prompt:].cpu()
    unfused = model if model.device.type == "cuda" else copy.deepcopy(reference).to(dtype)
    own = unfused(ids.to(model.device)).logits[:, prompt:]
    fused, own = (((y.cpu() - wanted).norm() / wanted.norm()).item() for y in (fused, own))
    assert stepper.is_fused
    assert fused <= 1.2 * own < 10 * torch.finfo(dtype).eps
    return stepper


def quantized(model, device, **options):
    """Returns it in int4, and a float32 model with the same weights."""
    model = pm.quantize_model(model.to(device), "int4", **options)
    reference = tiny.dequantized(model)
    reference.set_attn_implementation("eager")
    reference.model.rotary_emb = copy.deepcopy(model.model.rotary_emb).to(reference.device)
    return model, reference


def launches(gpu):
    names = (each.binary.name.removeprefix("packmul_") for each in gpu.launches)
    return Counter(name for name in names if name != "dequantize")


@one_architecture
@pytest.mark.parametrize("family", FUSED)
def test_the_rules_of_each_family(kernel_target, family):
    """Dense layers are called as modules, so this is the attention and the norms alone."""
    model = build(family)
    reference = copy.deepcopy(model).float()
    assert_as_close(model.to(kernel_target.device), reference)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FUSED)
def test_each_family_in_int4(cuda, family, dtype):
    stepper = assert_as_close(*quantized(build(family, dtype), cuda), steps=6)
    runs = []
    for _ in range(2):
        stepper.prefill(IDS[:, :4].to(cuda))
        runs.append(torch.stack([stepper.step(x) for x in IDS.T[4:].contiguous().to(cuda)]))
    assert runs[0].equal(runs[1])


@pytest.mark.parametrize("batch", [1, 12, 32])
def test_layers_of_a_real_size(cuda, batch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "initializer_range": 0.02}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    ids = torch.randint(64, (batch, 200), generator=torch.Generator().manual_seed(0))
    with cuda:
        model, reference = quantized(build("Llama", torch.bfloat16, **sizes), cuda)
    assert_as_close(model, reference, 4, ids)


@pytest.mark.parametrize(
    "kernel_target",
    [
        *(pytest.param(f"sim-sm{sm}", marks=pytest.mark.sim) for sm in (80, 90)),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-sm80")),
    ],
    indirect=True,
)
def test_float16_with_large_residuals(kernel_target):
    """Their products with the gains are beyond float16, and so are their squares."""
    model = build("Qwen2")
    model.model.embed_tokens.weight[:, 5] = 30_000
    for name, values in model.named_parameters():
        if name.endswith("layernorm.weight"):
            values[5] = 9
    assert_as_close(*quantized(model, kernel_target.device))
    if kernel_target.simulated:
        counts = launches(kernel_target.gpu)
        assert (counts["attention"], counts["norm"], counts.total()) == (2, 2, 2 * 5 + 2)


@one_architecture
def test_experts(kernel_target):
    model = build("GptOss", num_hidden_layers=1, layer_types=["sliding_attention"])
    assert_as_close(*quantized(model, kernel_target.device))
    if kernel_target.simulated:
        assert launches(kernel_target.gpu)["top_k"] == 1


@one_architecture
def test_hooks_below_the_attention_and_the_mlp_are_called(kernel_target):
    (model, reference), shapes = quantized(build("Qwen2"), kernel_target.device), []
    for each in (model, reference):
        first, second = each.model.layers
        for module in (first.self_attn.k_proj, first.mlp.down_proj, second.mlp.act_fn):
            module.register_forward_hook(lambda _, x, y: y * 0.5)
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(
        lambda _, x: shapes.append(x[0].shape)
    )
    assert_as_close(model, reference)
    assert shapes[:1] == [(2, 1, 128)]


@pytest.mark.parametrize(
    "path",
    ["", "norm", "layers.1", "layers.0.self_attn", "layers.1.self_attn.k_norm", "rotary_emb"],
)
def test_other_hooks_need_the_general_step(simulate, path):
    simulate("sm_90")
    model, calls = build("Qwen3"), []
    model.model.get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    stepper = Stepper(model, 2, 16)
    stepper.step(IDS[:, 0])
    assert calls == [path]
    assert not stepper.is_fused


def test_the_rehearsal_finds_every_kernel(simulate):
    gpu, compiled = simulate("sm_90").gpu, set()
    model = pm.quantize_model(build("Qwen2"), "int4")
    with mock.patch.object(launching, "ThreadPoolExecutor") as pool:
        stepper = Stepper(model, 2, 16)
        for call in pool().__enter__().map.call_args_list:
            compiled |= {kernel.binary() for kernel in call.args[1]}
    stepper.step(IDS[:, 0].contiguous())
    assert {each.binary for each in gpu.launches} == compiled
