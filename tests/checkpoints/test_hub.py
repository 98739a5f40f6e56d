"""The hub's options, on a cache that is laid out as the hub's client does it."""

from fnmatch import fnmatchcase
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import packmul as pm
from packmul.checkpoints import Hub, Source
from packmul.checkpoints.companions import companions
from packmul.cli import app
from tests.models import tiny
from tests.models.test_load import assert_same_model

NAME, COMMITS = "someone/model", {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The hub's client makes requests of its own, even with `local_files_only`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """`main` has GPT-2 at its top, and `v2` has a Llama in a subfolder."""
    root = tmp_path_factory.mktemp("cache")
    (repository := root / "models--someone--model").joinpath("refs").mkdir(parents=True)
    for revision, architecture, inside in [("main", "gpt2", ""), ("v2", "llama", "small/chat")]:
        (repository / "refs" / revision).write_text(COMMITS[revision])
        folder = repository / "snapshots" / COMMITS[revision] / inside
        tiny.build(architecture).save_pretrained(folder, max_shard_size="50KB")
        tiny.save_tokenizer(folder)
    return root


def test_the_options_choose_the_files(cache):
    options = {"cache_dir": cache, "local_files_only": True}
    assert_same_model(pm.load(NAME, "cpu", **options), tiny.build("gpt2"))
    options |= {"revision": "v2", "subfolder": "small/chat"}
    assert_same_model(pm.load(NAME, "cpu", **options), llama := tiny.build())
    assert pm.load_weights(NAME, **options)["lm_head.weight"].equal(llama.lm_head.weight)


def test_a_folder_has_subfolders_too(cache):
    folder = cache / "models--someone--model/snapshots" / COMMITS["v2"]
    assert pm.load(folder, "cpu", subfolder="small/chat").config.model_type == "llama"
    with pytest.raises(FileNotFoundError, match="has no subfolder 'large'"):
        pm.load(folder, "cpu", subfolder="large")


def test_a_missing_file_says_where_it_was_looked_for(cache):
    message = r"has no large/config\.json at revision v2 in the cache, and local_files_only is set"
    with pytest.raises(FileNotFoundError, match=message):
        pm.load(NAME, revision="v2", subfolder="large", cache_dir=cache, local_files_only=True)


@pytest.mark.parametrize(
    "name", ["revision", "token", "cache_dir", "subfolder", "local_files_only"]
)
def test_an_option_of_the_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"{name} is of type int"):
        pm.load(NAME, **{name: 2})


def test_every_download_has_the_token_and_the_same_commit(cache, monkeypatch):
    folder = cache / "models--someone--model/snapshots" / COMMITS["v2"] / "small/chat"
    fetch = mock.Mock(side_effect=lambda _, name, **__: next(folder.glob(name), None))
    monkeypatch.setattr("transformers.utils.hub.cached_file", fetch)
    monkeypatch.setattr("huggingface_hub.snapshot_download", rest := mock.Mock())
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    source = Source.at(NAME, Hub("v2", "secret", subfolder="small/chat"))
    (folder / "best").mkdir()
    (folder / "best/config.json").write_bytes((folder / "config.json").read_bytes())
    pm.load(source, "cpu")
    assert folder / "tokenizer.json" in companions(source, cache / "out").values()
    assert {call.kwargs["token"] for call in fetch.mock_calls + rest.mock_calls} == {"secret"}
    asked = rest.call_args.kwargs
    assert (asked["revision"], asked["allow_patterns"]) == (COMMITS["v2"], "small/chat/*")
    assert "small/chat/model.safetensors" in asked["ignore_patterns"]
    for name, rounds in {"best": [False, False], "2_Dense": [False, True]}.items():
        file = f"small/chat/{name}/model.safetensors"
        ignored = [call.kwargs["ignore_patterns"] for call in rest.mock_calls]
        assert [not any(fnmatchcase(file, p) for p in each) for each in ignored] == rounds
    assert "secret" not in repr(source)
    companions(Source.at(NAME, Hub(local_files_only=True)), cache / "out")
    assert fetch.call_args.kwargs["local_files_only"]
    assert rest.call_count == 2


@pytest.mark.parametrize("force", [False, True])
def test_a_patched_from_pretrained_passes_on_its_download_options(
    tmp_path, monkeypatch, restoring_transformers, force
):
    model = pm.quantize_model(tiny.build(), "int4", group_size=32)
    pm.save(model, folder := tmp_path / "saved")
    fetch = mock.Mock(side_effect=lambda _, name, **__: next(folder.glob(name), None))
    for module in ("utils.hub", "utils.peft_utils", "integrations.peft"):  # by release
        monkeypatch.setattr(f"transformers.{module}.cached_file", fetch, raising=False)
    pm.patch_transformers()
    options = {"force_download": force, "proxies": {"https": "unused"}}
    loaded = type(model).from_pretrained(NAME, config=model.config, **options)
    assert_same_model(loaded, model)
    calls = [call.kwargs for call in fetch.mock_calls if call.args[1] == "model.safetensors"]
    assert [call["force_download"] for call in calls] == [force] + [False] * (len(calls) - 1)
    assert all(call.kwargs["proxies"] == options["proxies"] for call in fetch.mock_calls)


def test_the_commands_take_them(cache, tmp_path):
    options = ["--revision", "v2", "--subfolder", "small/chat", "--cache-dir", str(cache)]
    options += ["--local-files-only", "--device", "cpu"]
    prompt = ["--prompt", "w1", "--max-new-tokens", "2"]
    for command in (["run", NAME, *prompt], ["quantize", NAME, str(tmp_path / "out")]):
        CliRunner().invoke(app, [*command, *options], catch_exceptions=False)
    assert (tmp_path / "out/tokenizer.json").exists()
    expected = pm.quantize_model(tiny.build(), "int4")
    torch.testing.assert_close(tiny.logits(pm.load(tmp_path / "out", "cpu")), tiny.logits(expected))
