"""Data-parallel training on two ranks. Each works out one process's result too, and compares."""

import contextlib
import copy
import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import packmul as pm
from packmul.hardware import NAMED
from tests.models import tiny
from tests.simulated import simulating
from tests.weight.variants import variant

F32, BF16 = torch.float32, torch.bfloat16
SGD = torch.optim.SGD, {"lr": 0.5, "momentum": 0.5}
BATCH = torch.randint(64, (4, 6), generator=torch.Generator().manual_seed(0))

# On CPU ranks transformers 5.17 resumes an optimizer onto "cpu:0", which torch.load does not know.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
)


def build(architecture="qwen3_moe", dtype=F32, head=None, tied=True, **options):
    model = tiny.build(architecture, dtype, tie_word_embeddings=tied, num_key_value_heads=1)
    pm.quantize_model(model, {"o_proj": "int8", "*": "int4"}, group_size=32, head=head)
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=0.5, **options))


def own(batch):
    return batch.chunk(2)[dist.get_rank()]


def whole(values):
    return values.full_tensor() if isinstance(values, DTensor) else values


def gradients(model, ids, wrapper=None):
    model.train().zero_grad()
    (wrapper or model)(ids, labels=ids, use_cache=False).loss.backward()
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}


def shard(model, **options):
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def ddp(architecture):
    model = build(architecture, head="int8")
    wanted = gradients(model, BATCH)
    assert_close(gradients(model, own(BATCH), DistributedDataParallel(model)), wanted)


def fsdp(architecture, checkpoints=False, **options):
    model = build(architecture, head="int8", **options)
    wanted = gradients(copy.deepcopy(model), BATCH)
    size = sum(p.nbytes for p in model.parameters() if isinstance(p, pm.Weight))
    if checkpoints:
        model.gradient_checkpointing_enable()
    shard(model)
    for _ in range(2):
        assert_close(gradients(model, own(BATCH)), wanted)
    layers = (m for m in model.modules() if hasattr(m, "_BIAS_OF"))
    held = {getattr(layer, name) for layer in layers for name in layer._BIAS_OF}
    assert (
        0.5 <= sum(p.to_local().untyped_storage().nbytes() for p in held) / size < 0.55
    )  # with each weight's padding


def fsdp_in_mixed_precision():
    """A float32 model with packed weights computes what the same one in bfloat16 does."""
    model = build("qwen2", head="int8")
    twin = copy.deepcopy(model)
    for values in twin.parameters():
        values.data = values.data.to(BF16)
    shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
    assert tiny.logits(model).equal(tiny.logits(twin))


def a_sharded_model():
    model = build()
    wanted = tiny.logits(model)
    answer = model.generate(tiny.IDS, max_new_tokens=2)
    shard(model)
    assert "experts=4, hidden=64" in repr(model)
    model.load_state_dict(get_model_state_dict(model))
    assert_close(tiny.logits(model.float()), wanted)
    torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
    assert model.generate(tiny.IDS, max_new_tokens=2, custom_generate=pm.generate).equal(answer)
    base = model.get_base_model()
    for action in (model.merge_and_unload, base.dequantize, partial(base.save_pretrained, "none")):
        with pytest.raises(ValueError, match="FSDP has sharded the model's packed weights"):
            action()


def an_adapter_on_a_sharded_head():
    model = build("qwen2", head="int8", target_modules=["lm_head"])
    wanted = gradients(copy.deepcopy(model), BATCH)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicas", "shards"))
    shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_close(gradients(model, own(BATCH)), wanted)
    assert [key.split(".")[-2] for key in peft.get_peft_model_state_dict(model)] == [
        "lora_A",
        "lora_B",
    ]


def a_resized_head_is_saved_with_the_adapter():
    for tied in (True, False):
        model = tiny.build("llama", F32, tie_word_embeddings=tied)
        model.resize_token_embeddings(72, mean_resizing=False)
        pm.quantize_model(model, "int4", group_size=32, head="int8")
        head, wanted = model.lm_head.weight.dequantize(), tiny.logits(model)
        model = shard(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        assert whole(state["base_model.model.lm_head.weight"]).equal(head)
        assert_close(tiny.logits(model), wanted)


def what_fused_layers_cannot_do():
    layer = build("qwen2", bias="all").get_base_model().model.layers[0]
    with pytest.raises(ValueError, match="apart from its block; load or quantize the model with"):
        fully_shard(layer.mlp.up_proj)
    with pytest.raises(ValueError, match="trains a bias that fused layers share"):
        fully_shard(layer)


def a_state_in_another_layout_is_refused():
    first, second = (
        fully_shard(pm.Linear.from_dense(torch.nn.Linear(64, 64), format, group_size=64))
        for format in ("int4", "fp4")
    )
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="weights that were packed differently"):
        second(torch.ones(1, 64))


def layers(seed):
    names = "act-order", "fp8-blocks", "nvfp4"
    return torch.nn.Sequential(
        *(
            pm.Linear(variant(name, 64, 64, seed).pack(), torch.zeros(64).requires_grad_())
            for name in names
        )
    )


def in_a_gpu_layout(wrap):
    """The ranks start with different weights, and end with the first one's."""
    with simulating(replace(NAMED["sm_90"], sms=2), 0):
        model, twin = layers(dist.get_rank()), layers(0)
        if dist.get_rank():  # of another size
            model[1].weight = torch.nn.Parameter(pm.quantize(torch.randn(64, 64), "fp8"), False)
        x = torch.randn(2, 64, dtype=BF16, requires_grad=True)
        found, wanted = wrap(model)(x), twin(x)
        assert found.equal(wanted)
        found.sum().backward()
        assert x.grad.equal(*torch.autograd.grad(wanted.sum(), x))


def different_layouts_are_refused():
    device = simulating(NAMED["sm_90"], 0) if dist.get_rank() else contextlib.nullcontext()
    with device, pytest.raises(ValueError, match=r"the ranks' devices pack Weight.* differently"):
        fully_shard(layers(0))


@contextlib.contextmanager
def launched():
    """Sets torchrun's variables. accelerate starts FSDP only on GPUs, unless it is made to."""
    rank, start = str(dist.get_rank()), AcceleratorState.__init__

    def on_any_device(state, *arguments, fsdp_plugin=None, **options):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "CI": "1"}  # without CI, TRL reports to the hub
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(AcceleratorState, "__init__", on_any_device),
        TemporaryDirectory() as folder,
    ):
        dist.broadcast_object_list(folders := [folder])
        yield Path(folders[0])
        dist.barrier()
    AcceleratorState._reset_state(reset_partial_state=True)


def plain_trainer(model, folder, data, **options):
    arguments = transformers.TrainingArguments(folder, **options)
    return transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=SGD)


def sft_trainer(model, folder, data, **options):
    import datasets
    import trl

    tiny.save_tokenizer(words := folder / f"words{dist.get_rank()}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(words, eos_token="<unk>")
    table = datasets.table.InMemoryTable.from_pydict({"input_ids": BATCH.tolist()})
    data = datasets.Dataset(table, fingerprint="batch")
    arguments = trl.SFTConfig(folder, bf16=False, router_aux_loss_coef=0.0, **options)
    return trl.SFTTrainer(
        model,
        arguments,
        train_dataset=data,
        processing_class=tokenizer,
        optimizer_cls_and_kwargs=SGD,
    )


def train(make_trainer, architecture, fsdp_config=None, **lora):
    """Takes a step of SGD, saves, and resumes for another."""
    make = partial(build, architecture, head="int8", **lora)
    twin = make()
    optimizer = torch.optim.SGD([p for p in twin.parameters() if p.requires_grad], **SGD[1])
    for _ in range(2):
        gradients(twin, BATCH)
        optimizer.step()

    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 1}
    options |= {"lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": 2, "max_grad_norm": 1e6}
    options |= {} if fsdp_config is None else {"fsdp": True, "fsdp_config": fsdp_config}
    data = [{"input_ids": row, "labels": row} for row in BATCH]
    with launched() as folder:
        for steps in (1, 2):
            trainer = make_trainer(model := make(), folder, data, max_steps=steps, **options)
            trainer.train(resume_from_checkpoint=steps == 2)
            is_sharded = not any(isinstance(p, pm.Weight) for p in model.parameters())
            assert is_sharded == (fsdp_config is not None)
            dist.barrier()
        saved = peft.load_peft_weights(str(folder / "checkpoint-2"))
        assert_close(saved, peft.get_peft_model_state_dict(twin))


def a_trainer_that_could_not_save_does_not_start():
    model = build("qwen2").unload()
    model.model.norm.requires_grad_()
    options = {"use_cpu": True, "report_to": "none", "fsdp": True, "fsdp_config": {"version": 2}}
    with launched() as folder, pytest.raises(ValueError, match="the model has no adapter"):
        plain_trainer(model, folder, [{"input_ids": BATCH[0]}], **options).train()


FSDP = {"version": 2, "cpu_ram_efficient_loading": True}
SMALL_UNITS = {"version": 2, "transformer_layer_cls_to_wrap": "Linear"}
CASES = {
    "ddp": partial(ddp, "qwen3_moe"),
    "fsdp": partial(fsdp, "qwen3_moe"),
    "fsdp-dora": partial(fsdp, "qwen2", checkpoints=True, use_dora=True),
    "ddp-gpu-layout": partial(in_a_gpu_layout, DistributedDataParallel),
    "fsdp-gpu-layout": partial(in_a_gpu_layout, partial(fully_shard, reshard_after_forward=True)),
    **{
        case.__name__: case
        for case in (
            fsdp_in_mixed_precision,
            a_sharded_model,
            an_adapter_on_a_sharded_head,
            a_resized_head_is_saved_with_the_adapter,
            a_trainer_that_could_not_save_does_not_start,
            what_fused_layers_cannot_do,
            a_state_in_another_layout_is_refused,
            different_layouts_are_refused,
        )
    },
    "trainer-ddp": partial(train, plain_trainer, "qwen2"),
    "trainer-fsdp-biases": partial(train, plain_trainer, "qwen2", SMALL_UNITS, bias="all"),
    "trainer-fsdp": partial(train, plain_trainer, "qwen3_moe", FSDP),
}
if find_spec("trl"):
    CASES["trl-ddp"] = partial(train, sft_trainer, "qwen3_moe")
    CASES["trl-fsdp"] = partial(train, sft_trainer, "qwen2", FSDP)
    CASES["trl-fsdp-untied"] = partial(train, sft_trainer, "qwen2", FSDP, tied=False)


def prepare(world_size):
    """Imports what is slow before the ranks are forked."""
    for name in ("Qwen2ForCausalLM", "Qwen3MoeForCausalLM", "Trainer"):
        getattr(transformers, name)
    if find_spec("trl"):
        import_module("trl.trainer.sft_trainer")
    return CASES
