"""TRL's trainers give a quantized model the adapter that they give its dequantized twin."""

import accelerate
import peft
import pytest
import torch
import transformers

import packmul as pm
from tests.integrations.test_peft import adapt, assert_gradients, gradients, seed  # noqa: F401
from tests.models import tiny

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

PROMPTS = {"prompt": ["w1 w2", "w7 w5"]}
COLUMNS = {
    "DPO": PROMPTS | {"chosen": [" w3", " w9 w4"], "rejected": [" w8 w6", " w2"]},
    "Distillation": PROMPTS,
    "GRPO": PROMPTS,
}
OPTIONS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
OPTIONS |= {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no"}
OPTIONS |= {"per_device_train_batch_size": 2}


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """TRL would report its use to the hub, and accelerate keep one precision for the process."""
    monkeypatch.setenv("CI", "1")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def with_packed_head(format):
    return pm.quantize_model(tiny.build(dtype=torch.float32), format, head="int8")


def trained(kind, model, folder, options, **parts):
    tiny.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<unk>")
    table = datasets.table.InMemoryTable.from_pydict(COLUMNS[kind])
    torch.manual_seed(1)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(folder, **OPTIONS | options),
        train_dataset=datasets.Dataset(table, fingerprint=kind),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]),
        **parts,
    )
    trainer.train()
    state = peft.get_peft_model_state_dict(trainer.model)
    return torch.cat([values.flatten() for name, values in state.items() if "lora_B" in name])


@pytest.mark.parametrize("kind", ["DPO", "Distillation"])
def test_losses_that_read_a_packed_head(kind, tmp_path):
    def adapter(model, teacher):
        if kind == "DPO":
            return trained(kind, model, tmp_path, {})
        return trained(kind, model, tmp_path, {"max_completion_length": 3}, teacher_model=teacher)

    models = with_packed_head("int4"), with_packed_head("int2")
    wanted = adapter(*map(tiny.dequantized, models))
    assert (adapter(*models) - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.sim
def test_a_float32_model_generates_in_the_trainers_precision(simulate, tmp_path):
    """A GPU's kernels take no float32, and GRPO calls `generate` outside of its autocast."""

    def rewards(completions, **_):
        return [1.0, 0.0]

    def adapter(model):
        options = {"bf16": True, "max_steps": 1, "num_generations": 2, "max_completion_length": 2}
        options["temperature"] = 100.0  # so that rounding decides no token
        return trained("GRPO", model, tmp_path, options, reward_funcs=rewards)

    simulate("sm_90")
    model = pm.quantize_model(tiny.build(num_hidden_layers=1), "int4")
    model = peft.prepare_model_for_kbit_training(model)
    with pytest.raises(TypeError, match=r"float32 model under torch\.autocast"):
        model.generate(tiny.IDS, max_new_tokens=1)
    wanted = adapter(tiny.dequantized(model))
    assert (adapter(model) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.sim
def test_a_compiled_loss_reads_a_packed_head(simulate):
    from trl.trainer.utils import _ChunkedLogProbFunction as Loss

    def scores(hidden, head):
        return Loss.apply(hidden, head, None, torch.arange(3), 1.0, 16)[0]

    simulate("sm_90")
    hidden, head = torch.randn(3, 64), pm.quantize(torch.randn(32, 64), "int8")
    wanted = (hidden @ head.dequantize().T).log_softmax(1).diagonal()
    torch.testing.assert_close(torch.compile(scores, backend="eager")(hidden, head), wanted)


def test_offloading_activations_leaves_the_weights(monkeypatch):
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    model = adapt(pm.quantize_model(tiny.build(dtype=torch.float32), "int4"), ["q_proj"])
    wanted = gradients(model)
    model.zero_grad()
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
        offloader = get_act_offloading_ctx_manager(model, False, False, min_offload_size=1)
    with offloader:
        loss = model(tiny.IDS, labels=tiny.IDS).loss
    moved = {tensor.dtype for tensor, is_moved, *_ in offloader.tracker.values() if is_moved}
    assert moved & {torch.float32, torch.uint8} == {torch.float32}
    loss.backward()
    assert_gradients({n: p.grad for n, p in model.named_parameters() if p.requires_grad}, wanted)
