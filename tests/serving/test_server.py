"""The example server on loopback, with real clients."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import qbackends
from helpers import breakable, layers
from serving import PATIENCE, ask, in_thread, text_of, tokens_of, wait_for
from subjects import EVERY_BACKEND, quantize


def watch(model):
    """A record of each generation: the length of its prompt, and once it ends, of its answer."""
    calls, generate = [], model.generate

    def watched(ids, **options):
        calls.append(call := {"prompt": ids.shape[1]})
        call["answer"] = generate(ids, **options).shape[1] - ids.shape[1]

    model.generate = watched
    return calls


@pytest.mark.parametrize("subject", EVERY_BACKEND)
def test_concurrent_streams_equal_their_serial_twins(
    subject, monkeypatch, byte_model, tokenizer, serial
):
    model = quantize(byte_model(num_hidden_layers=1), subject, monkeypatch)
    twin = copy.deepcopy(model)  # so that the served model's first calls are concurrent
    prompts = [f"{i} naïve café " * (1 + i % 4) for i in range(8)]
    hang_ups = [None, 2, None, None, 1, None, 4, None]
    gate = threading.Barrier(8, timeout=PATIENCE)

    def start_together(module, inputs):
        if inputs[0].shape[1] > 1:
            gate.wait()

    model.get_input_embeddings().register_forward_pre_hook(start_together)
    with in_thread(model, tokenizer) as client, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda p, h: ask(client, p, 10, h), prompts, hang_ups))
    expected = [serial(twin, prompt, 10) for prompt in prompts]
    assert len(set(map(tuple, expected))) > 4
    for lines, tokens, hang_up in zip(answers, expected, hang_ups, strict=True):
        assert tokens_of(lines) == tokens[:hang_up]
        if hang_up is None:
            assert lines[-1]["done"]
            assert text_of(lines) == tokenizer.decode(tokens)


def test_a_hang_up_stops_its_generation_and_a_waiting_one_never_starts(byte_model, tokenizer):
    model = qbackends.apply(byte_model(max_position_embeddings=4096))
    calls = watch(model)
    with in_thread(model, tokenizer, workers=1) as client:
        with client.stream("POST", "/generate", json={"prompt": "a", "max_new_tokens": 4000}):
            wait_for(lambda: calls, "the first generation")
            ask(client, "bb", 5, hang_up_after=0)
            assert client.get("/openapi.json").is_success  # the server has seen that hang-up
        assert len(tokens_of(ask(client, "ccc", 5))) == 5
    assert [call["prompt"] for call in calls] == [1, 3]
    assert calls[0]["answer"] < 4000


def test_characters_that_span_tokens_arrive_whole(byte_model, tokenizer):
    model, text = byte_model(), "é€😀!"
    wanted = tokenizer(text)["input_ids"]
    script = iter(wanted)

    def dictate(module, inputs, logits):
        logits[..., next(script)] = 1e4

    model.lm_head.register_forward_hook(dictate)
    with in_thread(model, tokenizer) as client:
        lines = ask(client, "a", len(wanted))
    assert [line["text"] for line in lines if line["text"]] == list(text)


def test_temperature_samples(byte_model, tokenizer):
    with in_thread(qbackends.apply(byte_model()), tokenizer) as client:
        first, second = (tokens_of(ask(client, "a", 8, temperature=2)) for _ in range(2))
    assert first != second


def test_a_backend_that_fails_in_midstream_is_replaced(byte_model, tokenizer, serial):
    backend = breakable()
    model = qbackends.apply(byte_model(), backend=[backend, "reference"])
    expected, steps = serial(model, "hello", 8), iter(range(8))

    def fail_at_the_fourth(module, inputs):
        if next(steps) == 3:
            backend.error = RuntimeError("the kernel would not launch")

    model.register_forward_pre_hook(fail_at_the_fourth)
    warned = pytest.warns(qbackends.QuantWarning, match="would not launch")
    with in_thread(model, tokenizer) as client, warned:
        assert tokens_of(ask(client, "hello", 8)) == expected
    assert {layer.backend for layer in layers(model).values()} == {"reference"}


def test_a_failure_with_no_fallback_is_named_and_the_server_lives(byte_model, tokenizer, serial):
    backend = breakable()
    model = qbackends.apply(byte_model(), backend=backend)
    with in_thread(model, tokenizer) as client:
        backend.error = RuntimeError("the kernel would not launch")
        (line,) = ask(client, "hello", 4)
        assert "would not launch" in line["error"]
        backend.error = None
        assert tokens_of(ask(client, "hello", 4)) == serial(model, "hello", 4)


def test_bad_requests_are_refused_before_the_stream_starts(byte_model, tokenizer):
    bodies = [
        ({"prompt": ""}, "at least 1 character"),
        ({"prompt": "a", "max_new_tokens": 0}, "max_new_tokens"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "max_tokens": 5}, "max_tokens"),
        ({"prompt": "a" * 30, "max_new_tokens": 3}, "exceed the model's 32"),
    ]
    with in_thread(byte_model(max_position_embeddings=32), tokenizer) as client:
        for body, reason in bodies:
            response = client.post("/generate", json=body)
            assert (response.status_code, reason in response.text) == (422, True)
        assert len(tokens_of(ask(client, "a" * 30, 2))) == 2


def test_no_request_is_long_enough_to_rewrite_the_rotary_frequencies(byte_model, tokenizer):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    model = byte_model(max_position_embeddings=64, rope_parameters=rope)
    before = model.model.rotary_emb.inv_freq.clone()
    with in_thread(model, tokenizer) as client:
        body = {"prompt": "a" * 10, "max_new_tokens": 7}
        assert client.post("/generate", json=body).status_code == 422
        assert len(tokens_of(ask(client, "a" * 10, 6))) == 6
    assert model.model.rotary_emb.inv_freq.equal(before)
