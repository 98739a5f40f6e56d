"""`packmul serve`, as a process on the loopback address."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import pytest
import torch
from typer.testing import CliRunner

import packmul as pm
from packmul.cli import app
from tests.cli.test_run import CHAT, continuation, save
from tests.models import tiny

# The command, but with a small cache for continuous batching, which would take most of the memory.
COMMAND = """
import functools, packmul.cli
from transformers.cli.serve import Serve
Serve.__init__ = functools.partialmethod(Serve.__init__, cb_num_blocks=32, cb_max_batch_tokens=64)
packmul.cli.main()
"""
REQUEST = {"messages": [{"role": "user", "content": "w1"}], "max_tokens": 6}


@contextmanager
def serving(folder, *options):
    """Yields the client's function for a chat completion, and the log of the server's start."""
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    arguments = ["serve", str(folder), "--port", "0", "--device", "cpu", *options]
    command, log, address = [sys.executable, "-c", COMMAND, *arguments], "", None
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                log += line
                if address := re.search(r"running on (http://127\.0\.0\.1:\d+)", line):
                    break
            assert address, log
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{address[1]}/v1", api_key="-", http_client=direct)
            yield partial(client.chat.completions.create, model=str(folder), **REQUEST), log
        finally:
            server.terminate()


def words(create, **fields):
    return create(extra_body=fields).choices[0].message.content.split()


def refusal(create, **fields):
    with pytest.raises(pytest.importorskip("openai").UnprocessableEntityError) as raised:
        create(extra_body=fields)
    return raised.value.response.text


def config(**settings):
    return {"generation_config": json.dumps(settings)}


def assert_greedy(model, answer):
    ids = torch.tensor([tiny.WORDS.index(word) for word in ["user", "w1", "assistant", *answer]])
    logits = model(ids[None]).logits[0, 2:-1]
    torch.testing.assert_close(logits[range(6), ids[3:]], logits.amax(1))


def test_the_openai_client_gets_a_streamed_answer(tmp_path):
    dense = save(tmp_path, chat_template=CHAT, dtype=torch.float32)
    with serving(tmp_path, "--format", "int2") as (create, log):
        chunks = create(stream=True)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
        for field, value in {"n": 2, "response_format": {"type": "json_object"}}.items():
            assert f"not support {field}" in refusal(create, **{field: value})
        greedy = words(create, temperature=0, n=1, presence_penalty=0, user="a")
        nucleus = words(create, top_p=0.99, seed=1)
        hot, again, other = (words(create, temperature=2, seed=seed) for seed in (1, 1, 2))
        assert words(create, seed=1, **config(temperature=2.0)) == hot
        with pytest.raises(pytest.importorskip("openai").BadRequestError):
            create(model=str(tmp_path / "other"))
    assert "(int2, on cpu)" in log
    unrounded = continuation(dense, "user w1 assistant")
    expected = continuation(pm.quantize_model(dense, "int2"), "user w1 assistant")
    assert "".join(pieces).split() == expected != unrounded
    assert sum(map(bool, pieces)) > 1
    assert greedy == expected
    assert nucleus != greedy != hot == again != other


@pytest.mark.parametrize("defaults", [{}, {"do_sample": True, "temperature": 0.7}])
def test_a_batched_request_has_its_effect_or_is_refused(tmp_path, defaults):
    model = tiny.build(dtype=torch.float32)
    model.lm_head.weight.data[32:] = model.lm_head.weight.data[:32]  # every best token has a twin
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path, CHAT)
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with serving(tmp_path, "--continuous-batching", "--format", "dense") as (create, _):
        greedy = words(create, temperature=0)
        assert_greedy(model, greedy)
        neutral = {"seed": 1, "stop": [], "frequency_penalty": 0, "logit_bias": {}}
        for fields in [{"temperature": 0, **neutral}, {"temperature": 1e-44}, config(top_k=1)]:
            assert words(create, **fields) == greedy
        for name, fields in {
            "stop": {"stop": ["w2"]},
            "frequency_penalty": {"frequency_penalty": 1},
            "logit_bias": {"logit_bias": {"9": 100}},
            "seed": {"seed": 0, "temperature": 1},
            "num_beams": config(num_beams=2),
            "temperature is -1": {"temperature": -1},
            "top_p is 7": {"top_p": 7},
            "top_k is 'a'": config(top_k="a"),
        }.items():
            assert name in refusal(create, stream=True, **fields)
        if not hasattr(import_module("transformers.cli.serving.utils"), "CBGenerateRunner"):
            assert "temperature" in refusal(create, temperature=2)  # as the first request was 0
            return
        assert (words(create) != words(create)) == bool(defaults)
        assert_greedy(model, words(create, temperature=2, top_p=0.001))
        for fields in [{"temperature": 2}, {"top_p": 0.99}, config(top_k=0), config(top_k=2**40)]:
            assert len({words(create, **fields)[0] for _ in range(12)}) > 2  # more than the twins
        assert len({words(create, temperature=1e-4)[0] for _ in range(12)}) <= 2


@pytest.mark.parametrize(
    ("options", "has_server", "message"),
    [
        (["--format", "int9"], True, "--format is 'int9'"),
        (["--host", ""], True, "--host is empty"),
        ([], False, r"pip install 'transformers\[serving\]'"),
        ([], True, "BertForMaskedLM, which does not generate text"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, monkeypatch, options, has_server, message):
    save(tmp_path, "bert")
    monkeypatch.setattr("transformers.utils.import_utils.is_serve_available", lambda: has_server)
    with pytest.raises((ValueError, ImportError), match=message):
        CliRunner().invoke(app, ["serve", str(tmp_path), *options], catch_exceptions=False)
