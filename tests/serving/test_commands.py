"""The commands ``generate``, ``chat`` and ``serve``, run as a user runs them."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys

import httpx
import openai
import pytest
import typer
from typer.testing import CliRunner

import qbackends
from api import chat, client_of, command, said, user
from helpers import SMOLLM, run_python, tiny
from qbackends.cli import app
from qbackends.cli.answering import Shared
from serving import PATIENCE, ROOT, wait_for

PROMPT = "(?<!-)> "


@pytest.fixture
def folder(tmp_path, chatty):
    """A float model that never ends its turn, and says only printable ASCII."""
    model, chatty.eos_token = tiny(vocab_size=258, max_position_embeddings=10**6), None
    model.lm_head.weight.data[94:] = 0
    model.save_pretrained(tmp_path)
    chatty.save_pretrained(tmp_path)
    return tmp_path


def run(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_the_three_commands_share_their_options():
    commands = typer.main.get_command(app).commands
    generate, talk, serve = (
        {option.opts[0]: option.help for option in commands[name].params}
        for name in ("generate", "chat", "serve")
    )
    shared = generate.items() & talk.items() & serve.items()
    assert generate.keys() - dict(shared).keys() == {"prompt", "--chat", "--compile"}
    assert talk.items() <= serve.items()
    assert {"--scheme", "--skip", "--embedding", "--calibration", "--seed"} <= dict(shared).keys()


def test_the_options_reach_the_model_and_the_answer(folder):
    options = ["--scheme", "int4-g32", "--skip", "*.down_proj", "--head", "float", "--embedding"]
    options += ["int8", "--temperature", 1.5, "--top-p", 0.9, "--seed", 4, "--max-new-tokens", 9]
    options += ["--system", "Be brief."]
    once = run("generate", folder, "Hello", *options)
    for fact in ("12 in int4-g32", "3 float", "Prompt: 43 tokens", "Answer: 9 tokens"):
        assert fact in once.stderr
    assert run("chat", folder, *options, input="Hello\n").stdout == once.stdout
    assert run("generate", folder, "Hello", *options, "--seed", 5).stdout != once.stdout


def test_calibration_a_size_a_plan_and_another_tokenizer(folder, tmp_path_factory):
    bare = tmp_path_factory.mktemp("bare")
    tiny(vocab_size=258).save_pretrained(bare)
    (bare / "text.txt").write_text("Some text to calibrate on. " * 200)
    (bare / "turns.jinja").write_text("{{ messages[-1].content }}?")
    options = ["--tokenizer", folder, "--chat-template", bare / "turns.jinja"]
    options += ["--calibration", bare / "text.txt", "--max-new-tokens", 1]
    log = run("generate", bare, "Hello", *options).stderr
    assert "in int4" in log
    assert "Prompt: 6 tokens" in log
    log = run("generate", bare, "Hello", *options, "--size", "4 bits").stderr
    assert re.search(r"in int[23]", log)
    (bare / "plan.json").write_text('{"*.down_proj": "int6-g32", "*": "int8"}')
    log = run("generate", folder, "Hello", "--scheme", bare / "plan.json", *options[-2:]).stderr
    assert "2 in int6-g32" in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "--temperature", "inf"], "--temperature"),
        (["chat", "--context", 10**7], "holds 1000000 tokens"),
        (["chat", "--chat-template", "absent.jinja"], "absent.jinja"),
        (["chat", "--scheme", "float", "--calibration", "self"], "--calibration"),
        (["serve", "--size", "1MB", "--scheme", "int4"], "drop --scheme"),
        (["generate", "a" * 99, "--context", 50], "room for 49"),
        (["generate", "a", "--no-chat", "--system", "b"], "--no-chat"),
        (["serve", "--api-key", ""], "API key"),
        (["serve", "--port", "TAKEN"], "another --host or --port"),
    ],
)
def test_what_is_wrong_is_named(arguments, message, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        name, *rest = (taken.getsockname()[1] if word == "TAKEN" else word for word in arguments)
        with pytest.raises(qbackends.UsageError, match=message):
            run(name, folder, *rest)


def test_a_subfolder_an_idle_option_and_an_unknown_command(folder):
    with pytest.warns(qbackends.QuantWarning, match="--top-p has no effect"):
        run("generate", folder.parent, "a", "--subfolder", folder.name, "--top-p", 0.5)
    with pytest.raises(qbackends.UsageError, match="no command /claer"):
        run("chat", folder, input="/claer\n")


def test_a_missing_extra_is_named_before_the_model_loads():
    script = """
        import sys
        sys.modules["fastapi"], sys.argv = None, ["qbackends", "serve", "absent"]
        from qbackends.cli import main
        main()
    """
    assert 'pip install ".[serve]"' in run_python("-c", script).stderr


def test_a_chat_remembers_clears_and_makes_room(folder, twin):
    model, options = qbackends.load(folder, scheme="int8"), ["--max-new-tokens", 8]
    first = twin(model, user("a\nb"))
    second = twin(model, [*user("a\nb"), {"role": "assistant", "content": first}, *user("c")])
    result = run("chat", folder, *options, input="a\\\nb\n\nc\n/clear\nc\n/exit\nd\n")
    assert result.stdout.splitlines() == [first, second, twin(model, user("c"))]
    assert "29 of them cached" in result.stderr
    cramped = run("chat", folder, *options, "--context", 70, input="a\nb\nc\n")
    assert "no longer sees the oldest 4 messages" in cramped.stderr
    assert cramped.stdout.splitlines()[2] == twin(model, user("c"))


def test_a_chat_in_a_terminal(folder):
    ours, theirs = pty.openpty()
    # A background job ignores SIGINT, and so would its children.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    line = [sys.executable, "-c", f"{heed}; from qbackends.cli import main; main()", "chat", folder]
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    screen = ""

    def until(pattern):
        nonlocal screen
        while not (found := re.search(pattern, screen, re.S)):
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096).decode(errors="replace")
            assert len(screen) < 20_000, f"{pattern} never came"
        screen = screen[found.end() :]
        return found

    def ask_and_stop(keys):
        until(PROMPT)
        os.write(ours, keys)
        until(r"\n.{40}")
        process.send_signal(signal.SIGINT)
        return int(until(r"Stopped\. Prompt: (\d+) tokens")[1])

    with subprocess.Popen(line, env=os.environ | {"TERM": "xterm"}, **ends) as process:
        try:
            assert ask_and_stop(b"ac\x1b[Db\r") == 22  # the left arrow makes it "abc"
            assert ask_and_stop(b"more\r") > 60  # the answer that was stopped is remembered
            until(PROMPT)
            os.write(ours, b"/clear\r")
            assert ask_and_stop(b"\x1b[A\x1b[A\x1b[A\r") == 22  # the up arrow recalls "abc"
            until(PROMPT)
            os.write(ours, b"\x04")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_the_documented_server_answers_and_finishes_on_sigterm(capsys, monkeypatch):
    page = (ROOT / "docs/serving.md").read_text()
    arguments = re.search(r"^qbackends serve (.*)", page, re.M)[1].split()
    example = re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1]
    assert SMOLLM in arguments
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("QBACKENDS_API_KEY", "unused")
    with command(*arguments, "--slots", 1) as server, client_of(server.url, "unused") as client:
        assert server.url.startswith("http://127.0.0.1:")
        exec(example.replace("http://127.0.0.1:8000", server.url), {})
        assert "Paris" in capsys.readouterr().out
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="another").models.list()
        asked = {"model": "smol", "max_tokens": 24, "user": "\x1b[2J"}
        expected = said(chat(client, "Tell a long story.", **asked))
        running, waiting = (chat(client, "Tell a long story.", stream=True, **asked) for _ in "ab")
        server.process.terminate()
        assert said(running) == said(waiting) == expected
        wait_for(lambda: server.process.poll() is not None, "the server to exit")
        assert server.process.returncode == 0
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/health", trust_env=False)
        log = server.log.read_text()
    assert "ended (length)" in log
    for unwanted in ("\x1b", "story", "Warning", "Traceback", "[transformers]"):
        assert unwanted not in log


def test_a_float_embedding_stays_float_under_a_size(folder):
    model, _ = Shared(str(folder), size="30 bits", embedding="float").load()
    assert qbackends.report(model).plan["model.embed_tokens"] is None
