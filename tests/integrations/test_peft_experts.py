"""LoRA on quantized experts is PEFT's on the dense ones: in its files, logits and gradients."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import packmul as pm
from packmul.nn.low_rank import Update
from tests.integrations.test_peft import adapt, assert_gradients, gradients, seed  # noqa: F401
from tests.models import families, test_fused_step, test_generate, tiny
from tests.models.test_families import assert_close, with_ternary_weights
from tests.models.tiny import logits
from tests.weight.variants import experts

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys")

BOTH = {"targets": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# Each layout of experts, and each way to name them. In most, a matrix is square.
CASES = [
    ("qwen3_moe", {"targets": "all-linear"}),
    ("qwen3_moe", {"targets": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ("qwen2_moe", {"targets": ["gate_proj", "up_proj", "down_proj"]}),
    ("deepseek_v3", {"targets": r".*\.(gate|up|down)_proj"}),
    ("mixtral", {"targets": ["w1", "w3"]}),
    ("gpt_oss", BOTH),
    ("llama4_text", BOTH),
    ("llama4_text", {"targets": [], "target_parameters": ["router.weight", "experts.down_proj"]}),
    ("jetmoe", {"targets": [], "target_parameters": ["input_linear.weight"]}),
]


def pair(family="qwen3_moe"):
    """Returns a dense model, and the same one in int8."""
    with_ternary_weights(dense := families.build(family))
    return dense, pm.quantize_model(copy.deepcopy(dense), "int8")


def count_packed(model):
    return sum(isinstance(values, pm.Weight) for values in model.parameters())


@pytest.mark.parametrize(("family", "options"), CASES, ids=str)
def test_an_adapter_goes_both_ways_and_merges(family, options, tmp_path):
    dense, model = pair(family)
    before, count, fresh = logits(dense), count_packed(model), copy.deepcopy(dense)
    twin = adapt(dense, **options)
    twin.save_pretrained(tmp_path / "theirs")
    ours = adapt(copy.deepcopy(model), **options)
    ours.save_pretrained(tmp_path / "ours")
    files = [
        load_file(tmp_path / side / "adapter_model.safetensors") for side in ("ours", "theirs")
    ]
    torch.testing.assert_close(*files)
    assert_close(logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "ours")), logits(ours))

    model = peft.PeftModel.from_pretrained(model, tmp_path / "theirs", is_trainable=True)
    assert_close(logits(model), wanted := logits(twin))
    assert not wanted.allclose(before, atol=1e-2)
    assert_gradients(gradients(model), gradients(twin), 1e-3)
    assert count_packed(model) == count
    with model.eval().disable_adapter():
        assert_close(logits(model), before)
    assert_close(logits(model.merge_and_unload()), wanted)


@pytest.mark.parametrize(("family", "options"), [CASES[0], CASES[5], ("llama", {})], ids=str)
def test_a_merged_adapter_counts_once_when_its_layers_are_quantized_again(family, options):
    def merged(model):
        (model := adapt(model, **options).eval()).merge_adapter()
        return model

    def requantized():
        return pm.quantize_model(merged(pair(family)[1]), "int8")

    dense = pair(family)[0]
    before, wanted = logits(dense), logits(merged(dense))

    def assert_near(model, target):
        """Rounding the merged weights costs far less than the adapter changes."""
        assert (logits(model) - target).norm() < 0.1 * (wanted - before).norm()

    assert_near(model := requantized(), wanted)
    model.unmerge_adapter()
    assert_near(model, wanted)
    with (model := requantized()).disable_adapter():
        assert_near(model, before)
    count = count_packed(model := requantized())
    with pytest.warns(UserWarning, match="merged"):
        assert_near(model := model.merge_and_unload(), wanted)
    assert count_packed(model) == count > 0


def test_transformers_own_loader_and_several_adapters(tmp_path):
    dense, model = pair()
    for name, alpha in {"a": 0.5, "b": 2}.items():
        adapt(copy.deepcopy(dense), lora_alpha=alpha).save_pretrained(tmp_path / name)
    for each in (dense, model):
        for name in "ab":
            each.load_adapter(str(tmp_path / name), name)
    for active in ("a", "b", ["a", "b"]):
        for each in (dense, model):
            each.set_adapter(active)
        assert_close(logits(model), logits(dense))


def test_an_adapter_with_a_module_for_each_expert(tmp_path):
    """transformers 4 had such modules, and PEFT joins their adapters as it loads them."""
    dense, _ = pair()
    dense.save_pretrained(tmp_path / "base")
    shapes = {"gate_proj": (32, 64), "up_proj": (32, 64), "down_proj": (64, 32)}
    peft.LoraConfig(r=2, target_modules=[*shapes]).save_pretrained(tmp_path)
    tensors = {
        f"base_model.model.model.layers.0.mlp.experts.{expert}.{name}.lora_{factor}.weight": 0.1
        * torch.randn(size)
        for expert in range(2)
        for name, (n, k) in shapes.items()
        for factor, size in {"A": (2, k), "B": (n, 2)}.items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    before, model = logits(dense), pm.load(tmp_path / "base", "cpu", format="int8")
    found, wanted = (logits(peft.PeftModel.from_pretrained(m, tmp_path)) for m in (model, dense))
    assert_close(found, wanted)
    assert not found.allclose(before, atol=1e-2)


@pytest.mark.parametrize("target", ["q_proj.weight", "o_proj.weight", "experts.down_proj_bias"])
def test_other_parameters_of_quantized_layers_are_refused(target):
    before = logits(model := pm.quantize_model(tiny.build("gpt_oss"), "int8"))
    with pytest.raises(NotImplementedError, match=f"target_parameters holds '{target}'"):
        adapt(model, [], target_parameters=[target])
    assert logits(model).equal(before)


def test_a_failed_injection_leaves_the_experts_as_they_were():
    before = logits(model := pair()[1])
    with pytest.raises(ValueError, match="does not work with lora_dropout"):
        adapt(model, **BOTH, lora_dropout=0.1)
    assert logits(model).equal(before)
    assert type(model.model.layers[0].mlp.experts) is pm.MoE


def check_updates(device, name, ids):
    """Compares with float64, one token and one expert at a time."""
    gate_up, down = experts(name, 3, 64, 64), experts(name, 3, 64, 32, seed=9)
    layer = pm.MoE(gate_up.pack(device), down.pack(device))
    shapes = (len(ids), 64), ids.shape, (3, 3, 64), (3, 64, 3), (3, 3, 32), (3, 64, 3)
    given = [(0.3 * torch.randn(shape)).bfloat16() for shape in shapes]
    dy, sizes = torch.randn(len(ids), 64).bfloat16(), [w.values.std() for w in (gate_up, down)]
    given[0] = (given[0] / sizes[0]).bfloat16()

    def ours():
        x, weights, *factors = leaves = [t.to(device).requires_grad_() for t in given]
        updates = [
            Update("gate_up", *factors[:2], 4 * sizes[0].item()),
            Update("down", *factors[2:], 4 * sizes[1].item()),
        ]
        y = layer(x, ids.to(device), weights, updates=updates)
        return [t.cpu() for t in (y, *torch.autograd.grad(y, leaves, dy.to(device)))]

    x, weights, a, b, c, d = leaves = [t.double().requires_grad_() for t in given]
    first, second = gate_up.values + 4 * sizes[0] * b @ a, down.values + 4 * sizes[1] * d @ c
    sums = torch.einsum("tjnk,tk->tjn", first[ids % 3], x)
    h = torch.nn.functional.silu(sums[..., 0::2]) * sums[..., 1::2]
    y = torch.einsum("tjnk,tjk,tj->tn", second[ids % 3], h, weights * ((ids >= 0) & (ids < 3)))
    wanted = y, *torch.autograd.grad(y, leaves, dy.double())
    for found, exact in zip(results := ours(), wanted, strict=True):
        assert (found - exact).norm() <= 0.03 * exact.norm()
    return results, ours


@pytest.mark.parametrize("name", ["int4-16", "fp8-blocks", "act-order"])
@pytest.mark.parametrize(
    "target",
    ["cpu", *(pytest.param(n, marks=getattr(pytest.mark, n[:3])) for n in ("sim-sm90", "gpu"))],
    indirect=True,
)
def test_updates_in_each_layout(target, name):
    results, again = check_updates(target.device, name, torch.randint(-1, 4, (9, 2)))
    if target.device.type == "cuda":
        assert all(map(torch.equal, results, again()))


@pytest.mark.parametrize("tokens", [0, 1, 2, 7, 50])
@pytest.mark.parametrize("choices", [(0, 3), (2, 3), (-1, 0), (-1, 5)], ids=str)
def test_updates_with_any_routing(tokens, choices):
    results, again = check_updates("cpu", "int4-16", torch.randint(*choices, (tokens, 2)))
    assert all(map(torch.equal, results, again()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_follows_the_adapter(device):
    model = test_generate.build("Qwen3Moe").to(device)
    model = model if device == "cpu" else model.half()

    def scores(**options):
        options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
        result, was_ours = test_generate.answer(
            model, tiny.IDS, custom_generate=pm.generate, **options
        )
        with torch.no_grad():
            wanted = model(result.sequences[:, :-1]).logits[0, -3:].float()
        assert was_ours
        assert (torch.cat(result.logits) - wanted).norm() < 0.03 * wanted.norm()
        return wanted

    before = scores()
    model = adapt(model, **BOTH, lora_alpha=64).eval()
    assert (scores() - before).norm() > 0.2 * before.norm()
    with model.disable_adapter():
        assert scores().equal(before)
    scores()
    model = model.merge_and_unload()
    assert (scores() - before).norm() > 0.2 * before.norm()


@test_fused_step.one_architecture
def test_the_fused_step_runs_the_adapter(kernel_target):
    dense = test_fused_step.build("Qwen3Moe", num_hidden_layers=1, num_experts_per_tok=4)
    model, reference = test_fused_step.quantized(dense, kernel_target.device)
    before, reference = logits(reference), adapt(reference, **BOTH, lora_alpha=4).eval()
    assert (logits(reference) - before).norm() > 0.1 * before.norm()
    model = adapt(model, **BOTH, lora_alpha=4).eval()
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    ids, bases = test_fused_step.IDS[:1], (model.get_base_model(), reference.get_base_model())
    with torch.no_grad():
        stepper, exact = (test_fused_step.Stepper(base, 1, 20) for base in bases)
        exact.prefill(ids[:, :-1])
        stepper.write(exact.read(9))
        found, wanted = stepper.step(ids[:, -1].to(model.device)), reference(ids).logits[:, -1]
    assert stepper.is_fused
    assert (found.cpu() - wanted).norm() < 0.01 * wanted.norm()
