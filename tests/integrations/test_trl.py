"""TRL's trainers give a quantized model the adapter that they give its dequantized twin."""

import peft
import pytest
import torch
import transformers

import packmul as pm
from tests.integrations.test_peft import seed  # noqa: F401
from tests.models import tiny

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

PROMPTS = {"prompt": ["w1 w2", "w7 w5"]}
COLUMNS = {
    "DPO": PROMPTS | {"chosen": [" w3", " w9 w4"], "rejected": [" w8 w6", " w2"]},
    "Distillation": PROMPTS,
}
OPTIONS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
OPTIONS |= {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no"}
OPTIONS |= {"per_device_train_batch_size": 2}


def with_packed_head(format):
    return pm.quantize_model(tiny.build(dtype=torch.float32), format, head="int8")


def trained(kind, model, teacher, folder):
    tiny.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<unk>")
    table = datasets.table.InMemoryTable.from_pydict(COLUMNS[kind])
    distils = kind == "Distillation"
    options = OPTIONS | ({"max_completion_length": 3} if distils else {})
    torch.manual_seed(1)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(folder, **options),
        train_dataset=datasets.Dataset(table, fingerprint=kind),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]),
        **({"teacher_model": teacher} if distils else {}),
    )
    trainer.train()
    state = peft.get_peft_model_state_dict(trainer.model)
    return torch.cat([values.flatten() for name, values in state.items() if "lora_B" in name])


@pytest.mark.parametrize("kind", COLUMNS)
def test_losses_that_read_a_packed_head(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # or TRL reports its use to the hub
    models = with_packed_head("int4"), with_packed_head("int2")
    wanted = trained(kind, *map(tiny.dequantized, models), tmp_path)
    assert (trained(kind, *models, tmp_path) - wanted).norm() < 0.01 * wanted.norm()
