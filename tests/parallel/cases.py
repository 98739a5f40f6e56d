"""What each rank runs. A rank works out the single-process result too, and compares."""

import copy
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

import packmul as pm
from packmul.nn.joint import Part
from packmul.nn.parallel import is_sharded
from tests.models import tiny
from tests.models.families import with_trait
from tests.parallel import training
from tests.weight.samples import assert_product, randn
from tests.weight.variants import experts, variant

F32, BF16 = torch.float32, torch.bfloat16
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMOLLM2 = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 72}
ALL_EXPERTS = {"self_attn": "attention", "experts": "intermediate"}


def build(architecture="llama", dtype=F32, **settings):
    """Biases, norms and sinks are random, so that a misplaced one shows."""
    return shaken(tiny.build(architecture, dtype, **HEADS | {"initializer_range": 0.1} | settings))


@torch.no_grad()
def shaken(model):
    for values in model.parameters():
        if values.dim() == 1:
            values += 0.2 * torch.randn_like(values)
    return model.eval()


def assert_same_on_all_ranks(values):
    everyone = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, values.detach().contiguous())
    assert all(other.equal(values) for other in everyone)


def assert_rounding(found, expected, steps=32):
    """Within so many roundings of the largest value, and the same bits on all ranks."""
    allowed = steps * torch.finfo(expected.dtype).eps * float(expected.detach().abs().max())
    assert_close(found, expected, rtol=0, atol=allowed)
    assert_same_on_all_ranks(found)


def elements(model):
    return sum(
        p.numel() for name, p in model.named_parameters() if "proj" in name or "experts" in name
    )


def fused_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, Part)]


def logits_and_gradient(model):
    x = model.get_input_embeddings()(tiny.IDS).detach().requires_grad_()
    logits = model(inputs_embeds=x).logits
    return logits, torch.autograd.grad(logits, x, randn(*logits.shape, dtype=logits.dtype))[0]


def language_model(architecture, format="int4", plan=None, options=None, **settings):
    model = build(architecture, **{"num_hidden_layers": 1} | settings)
    if format:
        pm.quantize_model(model, format, **{"group_size": 32, "symmetric": False} | (options or {}))
    size, (logits, gradient) = elements(model), logits_and_gradient(model)
    generate = partial(model.generate, tiny.IDS, max_new_tokens=2, do_sample=False, pad_token_id=0)
    tokens, fused = generate(), fused_layers(model)
    with warnings.catch_warnings(action="error"):
        assert pm.parallelize(model, plan=plan) is model
    assert fused_layers(model) == fused
    assert elements(model) < 1.4 * size / dist.get_world_size()
    assert_rounding(tiny.logits(model), logits)
    for pair in zip(logits_and_gradient(model), (logits, gradient), strict=True):
        assert_rounding(*pair)
    assert generate().equal(tokens)
    assert generate(cache_implementation="static").equal(tokens)


def bfloat16():
    model = pm.quantize_model(build("qwen2", BF16), "int4", group_size=32)
    expected = tiny.logits(model)
    assert_rounding(tiny.logits(pm.parallelize(model)), expected, steps=2)


def loaded(architecture, stored, format, head=None, **settings):
    """Each rank saves the same model, and reads only its shard back."""
    with TemporaryDirectory() as folder:
        model = build(architecture, **settings)
        pm.save(pm.quantize_model(model, stored, group_size=32) if stored else model, folder)
        whole = pm.load(folder, "cpu", format=format, head=head)
        model = pm.load(folder, "cpu", format=format, head=head, group=dist.group.WORLD)
        with pytest.raises(ValueError, match="one rank's shard, so it cannot be saved"):
            pm.save(model, Path(folder, "again"))
        assert not Path(folder, "again").exists()
    assert_rounding(tiny.logits(model), tiny.logits(whole))
    assert repr(model) == repr(pm.parallelize(whole))
    assert tiny.logits(model).equal(tiny.logits(whole))
    with pytest.raises(ValueError, match="one rank's shard, so it cannot be quantized"):
        pm.quantize_model(model, "int4")


def family_model(family):
    name = {"Gemma3": "Gemma3Text"}.get(family, family)
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 96}
    sizes |= HEADS | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    kind = getattr(transformers, f"{name}Config")
    mixture = dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4
    )
    mixture |= {"num_experts_per_tok": 2, "moe_k": 2, "moe_intermediate_size": 32, "n_group": 1}
    mixture |= {"topk_group": 1, "n_shared_experts": 1, "shared_expert_intermediate_size": 32}
    mixture |= {"first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 16}
    sizes |= {key: size for key, size in mixture.items() if hasattr(kind, key)}
    if family == "DeepseekV3":
        sizes |= {"num_key_value_heads": 4, "head_dim": 64}
    config = kind(**sizes, initializer_range=0.1)
    return shaken(getattr(transformers, f"{family}ForCausalLM")(config))


def family(name):
    model = family_model(name)
    expected = tiny.logits(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pm.parallelize(model)
    whole = (
        []
        if name in with_trait("shards_attention")
        else [f"every rank keeps all of each {name}Attention"]
    )
    assert [str(each.message).partition(":")[0] for each in caught] == whole
    assert_rounding(tiny.logits(model), expected)


def row_layers():
    """K = 200 cuts at 50, 100 and 150. The sum is rounded once, and has the bias once."""
    for name in ("int4-96", "act-order", "q4_k", "nvfp4", "fp8-blocks"):
        v, x, bias = variant(name, 24, 200), randn(5, 200), randn(24, seed=1)
        layer = pm.parallelize(pm.Linear(v.pack(), bias), plan={"": "row"})
        own = x.tensor_split(dist.get_world_size(), -1)[dist.get_rank()]
        assert_product(layer(own), x, v.values, bias)
        assert_same_on_all_ranks(layer(own))
        assert layer(own[:0]).shape == (0, 24)


def parts_that_overflow_float16():
    count = dist.get_world_size()
    w = pm.quantize(torch.ones(1, 16 * count, dtype=torch.float16), "fp8")
    layer = pm.parallelize(pm.Linear(w), plan={"": "row"})
    x = torch.full((1, 16), 30000.0 * (-1) ** dist.get_rank(), dtype=torch.float16)
    assert abs(layer(x).item()) < 1


class Block(nn.Module):
    """Its input also goes round the shards."""

    def __init__(self, **options):
        super().__init__()
        self.gate_up = pm.Linear.from_dense(nn.Linear(48, 2 * 101), "int4", **options)
        self.down = pm.Linear.from_dense(nn.Linear(101, 48), "int4", **options)
        self.head = nn.Linear(48, 7)

    def forward(self, x):
        return self.head(x + self.down(pm.swiglu(self.gate_up(x))))


BLOCK_PLAN = {"gate_up": ("column", 2), "down": "row", "head": "gather"}


def with_gradients(function, x, *others):
    y = function(x)
    return y, *torch.autograd.grad(y, (x, *others), randn(*y.shape).to(y))


def own_plan():
    block, x = Block(group_size=32), torch.randn(2, 3, 48, requires_grad=True)
    expected = with_gradients(block, x, block.down.bias)
    pm.parallelize(block, plan=BLOCK_PLAN)
    assert type(block.gate_up) is pm.Linear
    for sharded in (block, copy.deepcopy(block)):
        for pair in zip(with_gradients(sharded, x, sharded.down.bias), expected, strict=True):
            assert_rounding(*pair)
    with torch.autocast("cpu", BF16):
        assert block.down(torch.ones(1, block.down.in_features)).dtype == BF16


def batch_invariant():
    layer = pm.Linear.from_dense(nn.Linear(128, 96), "int4", batch_invariant=True)
    expected = layer(x := torch.randn(33, 128))
    pm.parallelize(layer, plan={"": "row"})
    x = pm.shard(x, dist.get_rank(), dist.get_world_size(), dim=-1)
    with torch.no_grad():
        assert_rounding(layer(x), expected)
        assert layer(x).equal(torch.cat([layer(token) for token in x.split(1)]))


def moe_layer(name="act-order"):
    gate_up, down = experts(name, 5, 2 * 72, 48).pack(), experts(name, 5, 48, 72, seed=5).pack()
    return pm.MoE(gate_up, down, torch.randn(5, 2 * 72), torch.randn(5, 48))


def moe(style):
    layer, x = moe_layer(), torch.randn(4, 48, requires_grad=True)
    ids = torch.tensor([[0, -1], [-1, -1], [4, 0], [5, 2]])
    weights = torch.rand(4, 2, requires_grad=True)
    expected = with_gradients(lambda x: layer(x, ids, weights), x, weights)
    pm.parallelize(layer, plan={"": style})
    for pair in zip(
        with_gradients(lambda x: layer(x, ids, weights), x, weights), expected, strict=True
    ):
        assert_rounding(*pair)


def subgroups():
    """Two copies of a model, each on two ranks, with inputs of their own."""
    group, _ = dist.new_subgroups(2)
    block, x = Block(), torch.randn(3, 48) + dist.get_rank() // 2
    expected = block(x)
    assert_close(pm.parallelize(block, group, plan=BLOCK_PLAN)(x), expected)


def shared_parameters_are_frozen():
    model = pm.parallelize(build("qwen3", num_key_value_heads=1, tie_word_embeddings=True))
    block = model.model.layers[0].self_attn
    trained = [name for name, p in block.named_parameters() if p.requires_grad]
    assert trained == ["o_proj.weight"]
    assert model.lm_head.weight is model.get_input_embeddings().weight


def refusals():
    model = pm.quantize_model(build(num_attention_heads=1, num_key_value_heads=1), "int4")
    expected, before = tiny.logits(model), repr(model)
    for plan, error, message in [
        (None, ValueError, "self_attn, a .*Attention, as 'attention': 1 heads are too few"),
        ({"mlp": "mlp", "norm": "row"}, ValueError, "model.norm, .* must be a plain"),
        ({"mlp": "attention"}, ValueError, "like Llama's, it must have head_dim"),
        ({"mlp": "expert"}, ValueError, "must be a packmul MoE"),
        ({"self_attn": "mlp"}, ValueError, "must consist of the linear layers"),
        ({"self_attn": ("attention", 2)}, ValueError, "takes no multiple"),
        ({"mlp": ("mlp", 128)}, ValueError, "96 intermediate channels in runs of 128 are too few"),
        ({"mlp": ("mlp", 0)}, ValueError, r"multiple in plan\['mlp'\] is 0"),
        ({"mlp": "rowwise"}, ValueError, "is 'rowwise'; it must be one of 'column', 'row'"),
        ({"ffn": "mlp"}, ValueError, "'ffn', which names no module"),
        ({"mlp": "mlp", "down_proj": "row"}, ValueError, "which is a part of it"),
        ({"o_proj": "row", "*.0.*o_proj": "column"}, ValueError, "two styles"),
        (["mlp"], TypeError, "it must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            pm.parallelize(model, plan=plan)
    with pytest.raises(RuntimeError, match="the fused all-reduce needs an NVIDIA GPU"):
        pm.parallelize(model, plan={"mlp": "mlp"}, fused_all_reduce=True)
    with pytest.raises(ValueError, match="the plan has no row-parallel layer"):
        pm.parallelize(model, plan={"lm_head": "gather"}, fused_all_reduce=True)
    with pytest.raises(TypeError, match="group is 2; it must be a process group"):
        pm.parallelize(model, 2)
    with pytest.raises(ValueError, match="no way to shard the layers of GPT2LMHeadModel"):
        pm.parallelize(tiny.build("gpt2"))
    twins = build()
    twins.model.layers[1].mlp.down_proj = twins.model.layers[0].mlp.down_proj
    with pytest.raises(ValueError, match=r"1\.mlp\.down_proj is the same layer as"):
        pm.parallelize(twins)
    assert not is_sharded(model)
    assert repr(model) == before
    assert tiny.logits(model).equal(expected)

    pm.parallelize(model, plan={"mlp": "mlp"})
    with pytest.raises(ValueError, match="one rank's shard, so it cannot be sharded again"):
        pm.parallelize(model)
    with pytest.raises(ValueError, match="one rank's shard, so it cannot be saved"):
        model.state_dict()


CASES = {
    "llama": partial(
        language_model, "llama", num_hidden_layers=2, attention_bias=True, mlp_bias=True
    ),
    "llama-uneven": partial(
        language_model, "llama", intermediate_size=100, vocab_size=67, **SMOLLM2
    ),
    "llama-dense": partial(language_model, "llama", None, attention_bias=True, mlp_bias=True),
    "qwen2": partial(language_model, "qwen2", options={"skip": ["k_proj", "down_proj"]}),
    "qwen3": partial(
        language_model, "qwen3", "nvfp4", options={"group_size": 16, "symmetric": True}
    ),
    **{
        f"{name}-{format or 'dense'}-{style}": partial(language_model, name, format, plan)
        for name in ("mixtral", "gpt_oss")
        for format in ("int4", None)
        for style, plan in {"expert": None, "intermediate": ALL_EXPERTS}.items()
    },
    "qwen3_moe": partial(language_model, "qwen3_moe"),
    "load-tied": partial(loaded, "qwen2", "int4", None, tie_word_embeddings=True),
    "load-head": partial(loaded, "llama", None, "int4", "int8"),
    "load-tied-head": partial(loaded, "qwen2", "int4", None, "int8", tie_word_embeddings=True),
    "load-quantizing": partial(loaded, "mixtral", None, "int4"),
    "load-one-divisor": partial(loaded, "qwen2", None, "nvfp4"),
    "load-dense": partial(loaded, "gpt_oss", None, None, intermediate_size=1024),
    "load-experts": partial(loaded, "gpt_oss", "mxfp4", None, intermediate_size=1024),
    **{f"moe-{style}": partial(moe, style) for style in ("expert", "intermediate")},
    **{
        case.__name__: case
        for case in (bfloat16, row_layers, parts_that_overflow_float16, own_plan, batch_invariant)
    },
}
AT_TWO = {
    **{case.__name__: case for case in (shared_parameters_are_frozen, refusals)},
    **{name: partial(family, name) for name in with_trait("shards_mlp")},
}
BY_WORLD_SIZE = {2: CASES | AT_TWO | training.CASES, 4: CASES | {"subgroups": subgroups}}


def prepare(world_size):
    """Imports the models before the ranks are forked."""
    if world_size == 2:
        training.prepare(world_size)
    for name in (
        with_trait("shards_mlp")
        if world_size == 2
        else ("Llama", "GptOss", "Mixtral", "Qwen2", "Qwen3")
    ):
        getattr(transformers, f"{name}ForCausalLM")
    return BY_WORLD_SIZE[world_size]
