"""`packmul serve`, as a process on the loopback address."""

import re
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import packmul as pm
from packmul.cli import app
from tests.cli.test_run import CHAT, continuation, save


def test_the_openai_client_gets_a_streamed_answer(tmp_path):
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    dense = save(tmp_path, chat_template=CHAT, dtype=torch.float32)
    arguments = ["serve", str(tmp_path), "--port", "0", "--device", "cpu", "--format", "int2"]
    command, log, address = [sys.executable, "-m", "packmul", *arguments], "", None
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                log += line
                if address := re.search(r"running on (http://127\.0\.0\.1:\d+)", line):
                    break
            assert address, log
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{address[1]}/v1", api_key="-", http_client=direct)
            request = {"messages": [{"role": "user", "content": "w1"}], "max_tokens": 6}
            chunks = client.chat.completions.create(model=str(tmp_path), stream=True, **request)
            pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
            for field, value in {"n": 2, "response_format": {"type": "json_object"}}.items():
                with pytest.raises(openai.UnprocessableEntityError) as refusal:
                    client.chat.completions.create(model=str(tmp_path), **request, **{field: value})
                assert f"not support {field}" in refusal.value.response.text
            neutral = {"n": 1, "presence_penalty": 0, "user": "a"}
            asked = [{"temperature": 0, **neutral}, {"top_p": 0.99, "seed": 1}]
            asked += [{"temperature": 2, "seed": seed} for seed in (1, 1, 2)]
            greedy, nucleus, hot, again, other = (
                client.chat.completions.create(model=str(tmp_path), **request, **settings)
                .choices[0]
                .message.content
                for settings in asked
            )
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(model=str(tmp_path / "other"), **request)
        finally:
            server.terminate()
    assert "(int2, on cpu)" in log
    unrounded = continuation(dense, "user w1 assistant")
    expected = continuation(pm.quantize_model(dense, "int2"), "user w1 assistant")
    assert "".join(pieces).split() == expected != unrounded
    assert sum(map(bool, pieces)) > 1
    assert greedy.split() == expected
    assert nucleus != greedy != hot == again != other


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
