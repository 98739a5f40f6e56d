"""`calibration=` on `quantize_model` and `load`."""

import copy
import itertools
import threading
import weakref

import pytest
import torch
from torch import nn

import packmul as pm
from packmul.checkpoints.tensors import Entry
from packmul.models.calibration import data, lockstep, run
from tests.checkpoints.folders import integers, normal, settings_of
from tests.formats.test_feedback import on_cpu_and_gpu
from tests.models import families, tiny
from tests.models.test_load import assert_same_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Few of the words, so that the inputs have directions that matter more.
IDS, OTHER_IDS = (integers(8, 8, 32, seed=seed, dtype=torch.int64) + 3 for seed in (0, 1))
TEXTS = [" ".join(tiny.WORDS[word] for word in row) for row in IDS.tolist()]
X = normal(256, 8) @ normal(8, 64, seed=1) + normal(256, 64, seed=2) / 10


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    for name in ("_TOKENS_ON_A_CPU", "_TOKENS_ON_A_GPU"):
        monkeypatch.setattr(data, name, (1024, 256))
    monkeypatch.setattr(data, "_SAMPLED_WINDOW", 16)


@pytest.fixture
def folder(tmp_path):
    tiny.build(num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    tiny.save_tokenizer(tmp_path / "dense")
    return tmp_path / "dense"


@torch.no_grad()
def distance(model, dense):
    ids = OTHER_IDS.to(dense.device)
    found, expected = (each(ids, use_cache=False).logits.float() for each in (model, dense))
    return (found - expected).square().sum(-1).median()


def gain(dense, format="int3", calibration=IDS, **options):
    plain = pm.quantize_model(copy.deepcopy(dense), format, **options)
    model = pm.quantize_model(copy.deepcopy(dense), format, calibration=calibration, **options)
    return distance(plain, dense) / distance(model, dense)


def mlp():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.ReLU(True), nn.Linear(64, 32))


def values(layer):
    return layer.weight.dequantize()


@on_cpu_and_gpu
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "mixtral", "gpt_oss", "llama4_text", "jetmoe", "mamba"]
)
def test_a_calibrated_model_is_closer_on_other_tokens(target, family):
    dtype = torch.float32 if target.device.type == "cpu" else torch.bfloat16
    assert gain(families.build(family, dtype).to(target.device)) > 1.5


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_the_stand_ins_for_experts_compute_what_the_model_does(family):
    """A head in 8 bits follows the dense pass, so any slip there would show in the logits."""
    dense = families.build(family, tie_word_embeddings=False)
    for name, bias in dense.named_parameters():
        if name.endswith("bias"):
            bias.data = normal(*bias.shape) / 10
    seen = []
    dense.model.norm.register_forward_hook(lambda _, __, y: seen.append(y))
    model = pm.quantize_model(copy.deepcopy(dense), "int4", head="int8", calibration=IDS)
    with torch.no_grad():
        dense(IDS, use_cache=False), model(IDS, use_cache=False)
    torch.testing.assert_close(seen[:2], seen[2:], rtol=1e-4, atol=1e-4)


def test_experts_gain_and_those_without_tokens_get_the_plain_search():
    dense = families.build("mixtral", num_local_experts=4)
    assert gain(dense, skip="self_attn") > 1.5
    plain = pm.quantize_model(copy.deepcopy(dense), "int3").model.layers[0].mlp.experts
    found = pm.quantize_model(dense, "int3", calibration=IDS[:1, :1]).model.layers[0].mlp.experts
    for name in ("gate_up", "down"):
        same = getattr(found, name).dequantize() == getattr(plain, name).dequantize()
        assert same.flatten(1).all(1).sum() == 2


@pytest.mark.parametrize("tied", [False, True])
def test_a_mixed_recipe_and_a_head_are_honoured(tied):
    dense = families.build("llama", tie_word_embeddings=tied)
    recipe = {"down_proj": "int8", "mlp": "nf4"}
    model = pm.quantize_model(
        copy.deepcopy(dense), recipe, head="int4", calibration=IDS, fuse=False
    )
    found = {
        n.split(".")[-2]: w.format for n, w in model.named_parameters() if type(w) is pm.Weight
    }
    head = "embed_tokens" if tied else "lm_head"
    assert found == {"gate_proj": "nf4", "up_proj": "nf4", "down_proj": "int8", head: "int4"}
    assert gain(dense, "int8", head="int3") > (1 if tied else 1.5)


@pytest.mark.parametrize(
    ("architecture", "calibration"),
    [("llama", "self"), ("gpt2", TEXTS), ("bert", TEXTS), ("t5", TEXTS), ("mixtral", [*IDS])],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loading_gives_what_quantize_model_gives(tmp_path, architecture, calibration):
    tiny.build(architecture, num_hidden_layers=1).save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    options = {"format": "int4", "calibration": calibration}
    options |= {"head": "int8"} if architecture == "llama" else {}
    model, state = pm.load(tmp_path, "cpu", **options), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        again = pm.quantize_model(pm.load(tmp_path, "cpu"), **options)
    assert torch.get_rng_state().equal(state)
    assert_same_model(model, again)
    assert not tiny.logits(model).equal(tiny.logits(pm.load(tmp_path, "cpu", format="int4")))
    assert model.config.to_dict() == pm.load(tmp_path, "cpu").config.to_dict()


@on_cpu_and_gpu
def test_it_writes_the_same_file_twice(folder, tmp_path, target):
    for name in "ab":
        pm.save(pm.load(folder, target.device, format="nf4", calibration="self"), tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1


def test_a_path_a_text_and_its_tokens_are_the_same(folder, tmp_path):
    (path := tmp_path / "text").write_text("\n".join(TEXTS))
    forms = path, "\n".join(TEXTS), iter(TEXTS), {"input_ids": IDS.view(-1, 64)}
    first, *others = (pm.load(folder, "cpu", format="int4", calibration=form) for form in forms)
    for model in others:
        assert_same_model(model, first)


def test_an_endless_stream_of_texts_is_cut_off(folder, monkeypatch):
    monkeypatch.setattr(data, "_STREAMED_TEXTS", 3)
    streamed, listed = (
        pm.load(folder, "cpu", format="int4", calibration=texts)
        for texts in (itertools.repeat("w1 w2"), ["w1 w2"] * 1028)
    )
    assert_same_model(streamed, listed)


def test_a_device_map_gives_the_same_weights(folder):
    options = {"format": "int4", "calibration": IDS}
    spread = pm.load(folder, device_map={"model.layers": "disk", "": "cpu"}, **options)
    assert tiny.logits(spread).equal(tiny.logits(pm.load(folder, "cpu", **options)))


@on_cpu_and_gpu
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_loading_never_holds_the_dense_layers(tmp_path, monkeypatch, target, architecture):
    """So a large model samples from an int4 copy."""
    tiny.build(architecture, torch.float16).save_pretrained(tmp_path)
    monkeypatch.setattr(run, "_MOST_DENSE_WEIGHTS", 0)
    alive, counts, read = [], [], Entry.read

    def watch(entry, *rows):
        tensor = read(entry, *rows)
        if "proj" in entry.name or "experts" in entry.name:
            alive.append(weakref.ref(tensor))
            counts.append(sum(each() is not None for each in alive))
        return tensor

    monkeypatch.setattr(Entry, "read", watch)
    model = pm.load(tmp_path, target.device, format="int3", calibration="self")
    assert 0 < max(counts) <= 4
    assert tiny.logits(model).isfinite().all()


def test_padding_is_not_measured():
    dense, mask = families.build("llama"), (torch.arange(32) < 20).expand(8, 32)
    by_name = {"input_ids": IDS.where(mask, 0), "attention_mask": mask.long()}
    first, second = (
        pm.quantize_model(copy.deepcopy(dense), "int4", calibration=[batch])
        for batch in (by_name, (IDS.where(mask, 40), mask.long()))
    )
    assert_same_model(first, second)


@on_cpu_and_gpu
@pytest.mark.parametrize(
    ("architecture", "name", "scale"),
    [("llama", "nvfp4", "auto"), ("mixtral", "nvfp4", "static"), ("llama", "fp8", "static")],
)
def test_static_scales_are_saved_as_compressed_tensors(tmp_path, target, architecture, name, scale):
    tiny.build(architecture, num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    options = {"format": name, "activations": name}
    model = pm.load(
        tmp_path / "dense", target.device, calibration=IDS, activation_scale=scale, **options
    )
    pm.save(model, tmp_path / "saved")
    (group,) = settings_of(tmp_path / "saved")["config_groups"].values()
    assert group["input_activations"]["dynamic"] in (False, "local")
    assert_same_model(pm.load(tmp_path / "saved", target.device), model)
    dense, dynamic = (pm.load(tmp_path / "dense", target.device, **each) for each in ({}, options))
    assert distance(model, dense) < distance(dynamic, dense)


@pytest.mark.parametrize(
    ("name", "expected"), [("int8", 100 / 127), ("fp8", 0.5), ("nvfp4", 2**-4)]
)
def test_a_static_scale_holds_the_largest_input(name, expected):
    batches = [X, torch.full((1, 64), -100.0)]
    options = {"activations": name, "activation_scale": "static", "calibration": batches}
    model = pm.quantize_model(mlp(), name, **options)
    assert model[0].weight._x_scale.item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_static_scale_serves_usual_inputs_beside_one_a_thousand_times_larger(name):
    dense, batches = mlp()[0], [X, 1000 * X[:1]]
    options = {"activations": name, "calibration": batches}
    static, dynamic = (
        pm.quantize_model(copy.deepcopy(dense), name, activation_scale=scale, **options)
        for scale in ("static", "token")
    )
    for x in batches:
        assert (static(x) - dense(x)).norm() < 1.5 * (dynamic(x) - dense(x)).norm()


class Branching(nn.Module):
    """Shares a weight, slices another, calls a layer twice, and never calls the last."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(mlp()[0] for _ in range(5))
        self.layers[1].weight = self.layers[0].weight

    def forward(self, x, goes_left):
        x = self.layers[0](self.layers[1](x))
        weight = self.layers[2].weight
        x = self.layers[2](x) if goes_left else nn.functional.linear(x, weight[:64])
        return self.layers[3](self.layers[3](x))


def test_any_control_flow_is_followed():
    dense, batches = Branching(), [(X[:100], False), {"x": X[100:], "goes_left": True}]
    plain = pm.quantize_model(copy.deepcopy(dense), "int3")
    with pytest.warns(UserWarning, match=r"never reached layers\.4\.weight"):
        model = pm.quantize_model(copy.deepcopy(dense), "int3", calibration=batches)
    assert model.layers[0].weight is model.layers[1].weight
    same = [values(a).equal(values(b)) for a, b in zip(model.layers, plain.layers, strict=True)]
    assert same == [False, False, False, False, True]
    errors = [(each(X, True) - dense(X, True)).norm() for each in (model, plain)]
    assert errors[0] < errors[1] / 1.5


class Residual(nn.Module):
    def __init__(self, layers, adds_in_place=False):
        super().__init__()
        self.layers, self.adds_in_place, self.last = nn.ModuleList(layers), adds_in_place, mlp()[3]

    def forward(self, x):
        x = x.clone()
        for layer in self.layers:
            x = x.add_(layer(x)) if self.adds_in_place else x + layer(x)
        return self.last(x)


def test_an_input_that_changes_in_place_is_measured_again():
    first, second = (
        pm.quantize_model(Residual([mlp()[0], mlp()[0]], each), "int3", calibration=X)
        for each in (False, True)
    )
    assert values(first.layers[1]).equal(values(second.layers[1]))


@pytest.mark.parametrize("ends_with_it", [False, True])
def test_a_layer_that_is_called_again_is_fitted_to_all_its_calls(monkeypatch, ends_with_it):
    monkeypatch.setattr(lockstep, "_SURVEYED_TOKENS", 512)
    dense, seen = Residual([mlp()[0]] * 8), []
    dense.last = nn.Identity() if ends_with_it else dense.last
    with torch.no_grad(), dense.layers[0].register_forward_pre_hook(lambda _, x: seen.extend(x)):
        expected = dense(X)
    plain, model = (
        pm.quantize_model(copy.deepcopy(dense), "int3", calibration=each) for each in (None, X)
    )
    assert (model(X) - expected).norm() < (plain(X) - expected).norm() / 1.5
    options = {"activations": "int8", "activation_scale": "static", "calibration": X}
    scale = pm.quantize_model(dense, "int8", **options).layers[0].weight._x_scale
    assert scale.item() == pytest.approx(torch.cat(seen).abs().max().item() / 127)


@pytest.mark.parametrize("head", [None, "int8"])
def test_no_logits_are_computed(head):
    model = families.build("llama")
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the head has run"))
    pm.quantize_model(model, "int4", head=head, calibration=IDS)
    assert type(model.model.layers[0].mlp.down_proj.weight) is pm.Weight


def test_a_batch_may_have_another_dtype():
    first, second = (pm.quantize_model(mlp(), "int4", calibration=x) for x in (X, X.double()))
    assert (values(first[0]) == values(second[0])).float().mean() > 0.9


def test_training_mode_and_the_batches_are_left_alone():
    batch = X.clone()
    model = pm.quantize_model(nn.Sequential(nn.ReLU(True), mlp()), "int4", calibration=batch)
    again = pm.quantize_model(mlp().eval(), "int4", calibration=X.relu())
    assert model.training
    assert batch.equal(X)
    assert values(model[1][3]).equal(values(again[3]))


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        ([], ValueError, "calibration is empty"),
        (3, TypeError, "calibration is a int; it must be 'self', "),
        ([[1, 2]], TypeError, r"calibration\[0\] is a list without values in a tensor"),
        (X[:0], TypeError, "is a Tensor without values"),
        ("Self", ValueError, "calibration is 'Self'; it must be 'self', "),
        (["a", X], TypeError, "calibration holds texts and a Tensor"),
        ("self", ValueError, "a Sequential is no language model"),
        (__file__, ValueError, "to read that file, give a Path"),
        ([__file__] * 2, ValueError, "calibration holds names of files"),
        ([X] * 1025, ValueError, "calibration has over 1024 batches"),
        ([X, (X, X)], ValueError, "cannot run batch 1 of calibration: TypeError"),
        ([X, X[:, :32]], ValueError, r"0\.weight takes 64 columns, but .* gives it \[256, 32\]"),
        ([X, X / 0], ValueError, r"cannot calibrate 0\.weight: its inputs hold inf"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_data_leaves_the_model_unchanged_and_no_thread(calibration, kind, message):
    model, threads = mlp(), threading.active_count()
    with pytest.raises(kind, match=message):
        pm.quantize_model(model, "int4", calibration=calibration)
    assert repr(model) == repr(mlp())
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)
    assert threading.active_count() == threads


def test_an_interruption_ends_every_pass(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.linalg, "cholesky", interrupt)
    model, threads = mlp(), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        pm.quantize_model(model, "int4", calibration=[X, X])
    assert threading.active_count() == threads
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"format": None}, "format is None, but calibration needs one"),
        ({"calibration": "w1 w2"}, "the calibration text is too short: it has 2 tokens"),
        ({"calibration": None, "activation_scale": "static"}, "which needs calibration"),
        ({"activations": "mxfp4", "activation_scale": "static"}, "needs activations='fp8'"),
        ({"group": object()}, "calibration and group are both given"),
    ],
)
def test_bad_arguments_are_named(folder, keywords, message):
    with pytest.raises(ValueError, match=message):
        pm.load(folder, "cpu", **{"format": "int4", "calibration": "self"} | keywords)


def test_models_that_cannot_take_the_data_are_refused(tmp_path):
    with pytest.raises(ValueError, match="a BertForMaskedLM does not write text"):
        pm.quantize_model(tiny.build("bert"), "int4", calibration="self")
    with pytest.raises(ValueError, match="the model names no checkpoint; tokenize"):
        pm.quantize_model(tiny.build(), "int4", calibration=TEXTS)
    pm.save(pm.quantize_model(tiny.build(), "int8"), tmp_path)
    with pytest.raises(ValueError, match="already quantized, and calibration needs the dense"):
        pm.load(tmp_path, "cpu", format="int4", calibration="self")


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "t5"])
def test_a_tokenizer_without_its_files_is_refused(tmp_path, architecture):
    """transformers makes one up, for which every word is unknown."""
    tiny.build(architecture, num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no vocabulary, so its files must be missing"):
        pm.load(tmp_path, "cpu", format="int4", calibration=TEXTS)


class Routed(nn.Module):
    """Its experts are layers of their own, which a batch calls only if it has tokens for them."""

    def __init__(self):
        super().__init__()
        self.first, self.last = mlp()[0], mlp()[3]
        self.experts = nn.ModuleList(mlp()[0] for _ in range(3))

    def forward(self, x):
        choices, x = (x[:, 0] > 0).long(), self.first(x)
        for index in choices.unique().tolist():
            x[choices == index] = self.experts[index](x[choices == index])
        return self.last(x)


def test_batches_that_take_different_experts_all_count():
    dense, batches = Routed(), [X[X[:, 0] > 0], X[X[:, 0] <= 0]]
    options = {"activations": "fp8", "activation_scale": "static", "calibration": batches}
    model = pm.quantize_model(copy.deepcopy(dense), "int3", **options)
    plain = pm.quantize_model(copy.deepcopy(dense), "int3", activations="fp8")
    assert [layer.weight._x_scale is None for layer in model.experts] == [False, False, True]
    assert values(model.experts[2]).equal(values(plain.experts[2]))
    for x in batches:
        assert (model(x) - dense(x)).norm() < (plain(x) - dense(x)).norm() / 1.5
