"""What ``qbackends serve`` refuses, and what it does when a client leaves."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from api import chat, complete, said, served, user
from qbackends.decode.engine import CHUNK_ROWS
from qbackends.serve import app, schema
from qbackends.serve import server as process
from serving import PATIENCE, wait_for

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
    (CHAT, {"temprature": 1}, "temprature"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format.type"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"tools": [TOOL]}, "tools"),
    (CHAT, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": TOOL}, "tool_choice"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "messages[0].tool_calls"),
    (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type"),
    (CHAT, {"messages": user(None)}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": ["a"]}, "messages[0]"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": user("a") * 4097}, "messages"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"chat_template_kwargs": {"role": True}}, "chat_template_kwargs.role"),
    (CHAT, {"chat_template_kwargs": {"messages": "a"}}, "chat_template_kwargs.messages"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"temperature": "0"}, "temperature"),
    (CHAT, {"temperature": 2.5}, "temperature"),
    (CHAT, {"stop": ""}, "stop[0]"),
    (CHAT, {"n": 10**9}, "n"),
    (CHAT, {"logit_bias": {"264": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias.a"),
    (CHAT, {"stream_options": {"include_usage": True}}, "stream_options"),
    (COMPLETE, {"suffix": "a"}, "suffix"),
    (COMPLETE, {"best_of": 2}, "best_of"),
    (COMPLETE, {"echo": True, "logprobs": 1}, "echo"),
    (COMPLETE, {"prompt": ""}, "prompt"),
    (COMPLETE, {"prompt": [1, -1]}, "prompt"),
    (COMPLETE, {"prompt": [1, 2.5]}, "prompt"),
]


def body_for(path, **fields):
    return ({"messages": user("a")} if path == CHAT else {"prompt": "a"}) | fields


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def post_and_wait(server, connection=None, **fields):
    """A connection that has sent a request, and has read nothing."""
    data = json.dumps(fields).encode()
    connection = connection or socket.socket()
    connection.connect(server.address)
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


class Steps:
    """Records the rows in each step of a model's decoder, and holds steps while ``open`` is not."""

    def __init__(self, model):
        decoder = model.model.session(model).engine.decoder
        self.rows, self.open, self.step = [], threading.Event(), decoder.step
        decoder.step = self

    def __call__(self, runs, logits):
        self.rows.append([len(run.x) for run in runs])
        assert self.open.wait(PATIENCE)
        return self.step(runs, logits)


def test_what_cannot_be_honoured_is_refused_by_name(chat_model, chatty):
    with served(chat_model(), chatty) as server:
        for path, fields, param in REFUSED:
            error = error_of(server.http.post(path, json=body_for(path, **fields)), 400)
            assert (error["param"], error["type"]) == (param, "invalid_request_error")
            assert f"'{param}'" in error["message"] or param in ("n", "prompt")
        neutral = {"store": False, "response_format": {"type": "text"}, "tools": [], "audio": None}
        assert said(chat(server.client, "a", **neutral)) == said(chat(server.client, "a"))
        assert server.slots.taken == 0


def test_malformed_bodies_and_unknown_routes(chat_model, chatty):
    bodies = [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"top_p": NaN}', b'{"prompt": "\\ud800"}']
    with served(chat_model(), chatty) as server:
        for body in bodies:
            assert "JSON" in error_of(server.http.post(COMPLETE, content=body), 400)["message"]
        assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings"), 404)["message"]
        error_of(server.http.get(CHAT), 405)


def test_any_value_of_any_field_is_answered_or_refused(chat_model, chatty):
    leaves = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5))
    keys = st.sampled_from(["role", "content", "type", "text", "function", "name", "1"])
    values = st.recursive(leaves, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=6)
    names = st.sampled_from([*schema.ChatBody.model_fields, *schema.CompletionBody.model_fields])

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([CHAT, COMPLETE]), names, values)
    def check(path, name, value):
        body = json.dumps(body_for(path, **{"max_tokens": 2} | {name: value}))
        response = server.http.post(path, content=body)
        if not response.is_success:
            error_of(response, 404 if name == "model" and isinstance(value, str) else 400)

    with served(chat_model(), chatty, context=32, slots=2, queue=2) as server:
        check()


def test_an_api_key(chat_model, chatty):
    with served(chat_model(), chatty, key="secret") as server:
        assert said(chat(server.client, "a"))
        stranger = server.client.with_options(api_key="secre")
        for ask in (stranger.models.list, lambda: chat(stranger, "a")):
            with pytest.raises(openai.AuthenticationError):
                ask()
        for header in (b"secret", b"Basic secret", b"Bearer \xe9"):
            error_of(server.http.post(COMPLETE, headers={"Authorization": header}), 401)
        assert error_of(server.http.get("/v1/models/tiny"), 401)["code"] == "invalid_api_key"
        assert server.http.get("/health").is_success


def test_an_overlong_prompt_is_refused_without_reading_it_all(chat_model, chatty, monkeypatch):
    read, encode = [], chatty.encode
    with served(chat_model(), chatty, context=64) as server:
        assert complete(server.client, "a" * 60, max_tokens=4).usage.total_tokens == 64
        assert complete(server.client, "a" * 63, max_tokens=None).usage.total_tokens == 64
        monkeypatch.setattr(chatty, "encode", lambda t, **o: read.append(len(t)) or encode(t, **o))
        for ask, length, count in [
            (complete, 60, 5),
            (complete, 64, None),
            (complete, 10**6, 1),
            (chat, 10**6, 1),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                ask(server.client, "a" * length, max_tokens=count)
            assert caught.value.code == "context_length_exceeded"
    assert max(read) < 2000


def test_a_body_that_is_too_large_or_too_slow(chat_model, chatty, monkeypatch):
    with served(chat_model(), chatty) as server:
        data = b" " * (app.LARGEST_BODY + 1)
        for content in (data, iter([data[:9], data[9:]])):  # the second states no length
            assert "4 MiB" in error_of(server.http.post(CHAT, content=content), 413)["message"]
        monkeypatch.setattr(app, "BODY_SECONDS", 0.05)
        for length, status in ((10**12, b"413"), (10, b"408")):
            with socket.create_connection(server.address, PATIENCE) as connection:
                head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n"
                connection.sendall(head.encode())
                assert connection.recv(12).endswith(status)
        assert server.slots.taken == 0


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="the limit needs Linux")
def test_a_client_that_reads_nothing_is_dropped(chat_model, chatty, monkeypatch):
    monkeypatch.setattr(process, "READ_SECONDS", 0.5)
    body = {"prompt": "a" * 1000, "echo": True, "max_tokens": 1, "stream": True, "n": 8}
    with socket.socket() as connection, served(chat_model(), chatty) as server:
        # Small buffers let a short reply fill them.
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        post_and_wait(server, connection, **body)
        wait_for(lambda: server.uvicorn.server_state.total_requests, "the reply to be written")
        wait_for(lambda: not server.uvicorn.server_state.connections, "the client to be dropped")
        assert server.slots.taken == 0


def test_what_a_template_would_leave_out_is_refused(chat_model, chatty):
    chatty.chat_template = (
        "{% if 'quiet' not in messages[0].content %}<tool_call></tool_call>{{ tools }}{% endif %}"
        "{% for m in messages %}"
        "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}{% endfor %}"
    )
    system = [{"role": "system", "content": "Be brief."}]
    with served(chat_model(), chatty) as server:
        once, twice = (chat(server.client, system * n + user("a")).usage for n in (1, 2))
        assert twice.prompt_tokens - once.prompt_tokens == len("\n\nBe brief.")
        with pytest.raises(openai.BadRequestError, match="system message that starts 'Be brief"):
            chat(server.client, user("a") + system)
        assert chat(server.client, "loud", tools=[TOOL]).choices
        with pytest.raises(openai.BadRequestError, match="leave out 'tools'"):
            chat(server.client, "quiet", tools=[TOOL])


def test_a_full_queue_refuses_and_a_hang_up_frees_its_place(chat_model, chatty, twin):
    expected = twin(model := chat_model(), "a")
    steps = Steps(model)
    with served(model, chatty, slots=1, queue=1) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(complete, server.client, "a")
        wait_for(lambda: steps.rows, "the first request to run")
        with post_and_wait(server, prompt="never"):
            wait_for(lambda: server.slots.taken == 2, "the second to wait")
            with pytest.raises(openai.RateLimitError, match="full") as caught:
                complete(server.client, "b")
            assert caught.value.response.headers["retry-after"] == "1"
            assert server.http.get("/health").is_success
        wait_for(lambda: server.slots.taken == 1, "the second's place to be free")
        steps.open.set()
        assert said(first.result()) == expected
        assert said(complete(server.client, "a")) == expected
    assert steps.rows == [[1]] * 16


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [1, 1500], ids=["in its answer", "in its prompt"])
def test_a_hang_up_stops_its_work(stream, length, chat_model, chatty):
    steps = Steps(model := chat_model())
    with served(model, chatty) as server:
        with post_and_wait(server, prompt="a" * length, max_tokens=500, stream=stream):
            wait_for(lambda: steps.rows, "the first step")
        wait_for(lambda: not server.slots.taken, "the server to notice")
        steps.open.set()
    assert steps.rows == [[min(length, CHUNK_ROWS)]]


def test_a_hang_up_in_a_shared_step_harms_no_other(chat_model, chatty, twin):
    expected = twin(model := chat_model(), "a", 30)
    steps, engine = Steps(model), model.model.session(model).engine
    with served(model, chatty) as server, ThreadPoolExecutor() as pool:
        staying = pool.submit(complete, server.client, "a", max_tokens=30)
        wait_for(lambda: steps.rows, "the first step")
        with post_and_wait(server, prompt="b" * 1500):
            wait_for(lambda: engine._worker, "the second request to reach the decoder")
        wait_for(lambda: server.slots.taken == 1, "the server to notice")
        steps.open.set()
        assert said(staying.result()) == expected
    assert sum(map(sum, steps.rows)) <= 30 + CHUNK_ROWS
