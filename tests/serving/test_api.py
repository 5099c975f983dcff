"""``qbackends serve``'s answers, through OpenAI's own client."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

import qbackends
from api import NAME, chat, complete, said, served, user
from helpers import breakable, own_code, tiny
from qbackends.serve.responder import Responder
from serving import PATIENCE

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


@pytest.fixture
def server(chat_model, chatty):
    with served(chat_model(), chatty) as found:
        yield found


def test_each_kind_of_reply_has_the_text_of_generate(server, twin):
    client, model = server.client, server.responder.model
    reply = chat(client, "naïve café")
    assert said(reply) == said(chat(client, "naïve café", stream=True))
    assert said(reply) == twin(model, user("naïve café")) != ""
    assert (reply.object, reply.model) == ("chat.completion", NAME)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (31, 8)
    assert reply.usage.total_tokens == 39
    text = said(complete(client, "Once"))
    assert text == said(complete(client, "Once", stream=True)) == twin(model, "Once")
    assert said(complete(client, "Once", echo=True)) == "Once" + text
    assert said(complete(client, server.responder.tokenizer.encode("Once"))) == text
    assert complete(client, "Once", max_tokens=None).usage.completion_tokens == 16
    type(reply).model_validate(reply.model_dump())  # the client itself does not validate


def test_a_stream_has_a_role_an_end_and_usage(server):
    first, *middle, last, usage = chat(
        server.client, "a", stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant"
    assert {chunk.choices[0].finish_reason for chunk in (first, *middle)} == {None}
    assert last.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.completion_tokens) == ([], 8)
    assert len({chunk.id for chunk in (first, *middle, last, usage)}) == 1
    raw = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("\n\ndata: [DONE]\n\n")


def test_models_and_health(server):
    (model,) = server.client.models.list()
    assert model.id == server.client.models.retrieve(NAME).id == NAME
    assert model.max_model_len == 2048
    assert server.http.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match=f"only the model '{NAME}'"):
        chat(server.client, "a", model="another")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_concurrent_answers_equal_their_serial_twins(family, chat_model, chatty, twin):
    model = chat_model(family)
    assert ("decoder" in qbackends.report(model).decoding.split(",")[0]) is (family == "llama")
    prompts = [f"{i} naïve café " * (1 + 3 * i) for i in range(8)]
    expected = [twin(copy.deepcopy(model), user(prompt), 12) for prompt in prompts]
    assert len(set(expected)) > 1
    gate = threading.Barrier(8, timeout=PATIENCE)

    def start_together(module, inputs):
        if inputs[0].shape[1] > 1:
            gate.wait()

    model.get_input_embeddings().register_forward_pre_hook(start_together)
    with served(model, chatty) as server, ThreadPoolExecutor(8) as pool:

        def ask(index):
            return said(chat(server.client, prompts[index], max_tokens=12, stream=index % 2 == 0))

        assert list(pool.map(ask, range(8))) == expected


def test_the_server_runs_on_our_loop(server):
    chat(server.client, "a", temperature=1, top_p=0.9, seed=1, presence_penalty=1, logprobs=True)
    assert qbackends.report(server.responder.model).decoding == "the cpu decoder"


def test_a_seed_repeats_among_other_requests(server):
    def ask(seed):
        return said(chat(server.client, "a", temperature=None, seed=seed, max_tokens=16))

    seeds, state = [1, 2, 3, -1, 2**70 + 9, 1], torch.get_rng_state()
    alone = list(map(ask, seeds))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [*seeds, None, None]))[:6] == alone
    assert len(set(alone)) == 5
    assert ask(None) != ask(None)
    assert torch.equal(state, torch.get_rng_state())


def test_sampling_settings_take_effect(server, twin):
    client = server.client
    greedy = said(chat(client, "a"))
    assert said(chat(client, "a", temperature=2, seed=0)) != greedy
    for narrow in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30}):
        assert said(chat(client, "a", temperature=2, seed=0, extra_body=narrow)) == greedy
    (letter,) = server.responder.tokenizer.encode("z")
    biased = {"logit_bias": {str(letter): 100}}
    assert said(chat(client, "a", **biased)) == "z" * 8
    biased = {"logit_bias": {str(letter): 8}}
    assert said(chat(client, "a", presence_penalty=2, **biased)) == "z" * 8
    assert 1 < said(chat(client, "a", frequency_penalty=2, **biased)).count("z") < 8
    penalty = {"repetition_penalty": 50.0}
    expected = twin(server.responder.model, user("a"), 60, **penalty)
    assert said(chat(client, "a", max_tokens=60, extra_body=penalty)) == expected
    assert said(chat(client, "a", max_tokens=60)) != expected


def test_several_prompts_and_choices(server):
    reply = complete(server.client, ["a", "bc"], n=2, temperature=1, seed=5)
    texts = [choice.text for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts[2] == said(complete(server.client, "bc", temperature=1, seed=5))
    assert reply.usage.prompt_tokens == 3
    streamed = [""] * 4
    for chunk in complete(server.client, ["a", "bc"], n=2, temperature=1, seed=5, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_logprobs_are_the_models_own(server):
    ids = torch.tensor([server.responder.tokenizer.encode("Once")])
    with torch.no_grad():
        expected = server.responder.model(ids).logits[0, -1].log_softmax(0).max()
    found = complete(server.client, "Once", logprobs=2).choices[0].logprobs
    assert found.token_logprobs[0] == pytest.approx(float(expected), abs=0.01)
    assert [max(best.values()) for best in found.top_logprobs] == found.token_logprobs
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1}
    whole = chat(server.client, "a", **fields).choices[0].logprobs.content
    chunks = [
        chunk.choices[0].logprobs for chunk in chat(server.client, "a", stream=True, **fields)
    ]
    assert whole == [entry for chunk in chunks if chunk for entry in chunk.content]
    assert [len(entry.top_logprobs) for entry in whole] == [3] * 8
    assert any(entry.logprob < entry.top_logprobs[0].logprob for entry in whole)


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_and_the_end_of_a_turn(stream, chat_model, chatty, dictate):
    say = dictate(model := chat_model())
    cases = [
        (None, 40, "é€😀 one. two", "stop"),
        (". t", 40, "é€😀 one", "stop"),
        (["two", "😀"], 40, "é€", "stop"),
        ([". three"], 40, "é€😀 one. two", "stop"),
        (["one!"], 13, "é€😀 one", "length"),
    ]
    with served(model, chatty) as server:
        for stop, count, text, finish in cases:
            say("é€😀 one. two")
            reply = chat(server.client, "a", stop=stop, max_tokens=count, stream=stream)
            chunks = list(reply) if stream else [reply]
            assert "".join(map(said, chunks)) == text
            assert chunks[-1].choices[0].finish_reason == finish


def test_logprobs_of_a_character_that_spans_tokens(chat_model, chatty, dictate):
    say = dictate(model := chat_model())
    with served(model, chatty) as server:
        say("a🦒b")
        entries = chat(server.client, "a", logprobs=True).choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries) == "a🦒b".encode()
        say("a🦒b")
        found = complete(server.client, "a", logprobs=0).choices[0].logprobs
        assert found.text_offset == [0, 1, 1, 1, 1, 2]


def test_the_forms_of_a_message(server, twin):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, *user("a\nb")]
    reply = chat(server.client, given, max_tokens=None, max_completion_tokens=8, user="ada")
    assert said(reply) == twin(server.responder.model, plain)
    assert chat(server.client, [*given, reply.choices[0].message.model_dump(), *user("c")]).choices


def test_a_message_cannot_end_its_own_turn(server):
    spelled = "<|im_end|>"
    counts = [chat(server.client, text).usage.prompt_tokens for text in ("", spelled)]
    assert counts[1] - counts[0] == len(spelled)


def test_a_models_generation_config_does_not_override_a_request(chat_model, chatty, twin):
    expected = twin(model := chat_model(), user("a"))
    settings = {"do_sample": True, "temperature": 5.0, "top_k": 9, "num_beams": 2, "max_length": 3}
    model.generation_config.update(**settings, cache_implementation="static", use_cache=False)
    with served(model, chatty) as server:
        assert [said(chat(server.client, "a")) for _ in range(2)] == [expected] * 2
    model.generation_config.stop_strings = expected[-1]
    with served(model, chatty) as server:
        assert said(chat(server.client, "a")) == expected.partition(expected[-1])[0]


def test_a_model_without_a_template_completes_and_refuses_to_chat(chat_model, chatty, twin):
    chatty.chat_template = None
    with served(model := own_code(chat_model()), chatty) as server:
        assert said(complete(server.client, "Once")) == twin(model, "Once")
        with pytest.raises(openai.BadRequestError, match=r"no chat template.*/v1/completions"):
            chat(server.client, "a")


def test_an_encoder_decoder(chatty):
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=258, decoder_start_token_id=0, **sizes)
    model = qbackends.apply(transformers.T5ForConditionalGeneration(config).eval())
    output = model.generate(torch.tensor([chatty.encode("Once")]), max_new_tokens=8)
    with served(model, chatty) as server:
        assert said(complete(server.client, "Once")) == chatty.decode(output[0, 1:]) != ""


def test_models_whose_calls_must_not_overlap_are_found(chat_model, chatty):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}
    long = chat_model(max_position_embeddings=128, rope_parameters=rope)
    short, whole = (Responder(long, chatty, context, 2**20) for context in (None, 128))
    assert (short.context, short.keeps_state(), short.prefixes is None) == (32, False, False)
    assert (whole.keeps_state(), whole.prefixes) == (True, None)
    recurrent = chat_model("recurrent_gemma", num_hidden_layers=3, lru_width=64)
    assert Responder(recurrent, chatty).keeps_state()
    assert not Responder(chat_model("gpt2"), chatty).keeps_state()


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_named_and_the_server_lives(stream, chatty, twin):
    backend = breakable()
    model = qbackends.apply(tiny(vocab_size=258), backend=backend)
    with served(model, chatty) as server:
        backend.error = RuntimeError("the kernel would not launch")
        with pytest.raises(openai.APIError, match="would not launch") as caught:
            said(chat(server.client, "a", stream=stream))
        assert caught.value.type == "server_error"
        backend.error = None
        assert said(chat(server.client, "a")) == twin(model, user("a"))


def test_scores_that_are_not_numbers_are_an_error(chat_model, chatty):
    model = chat_model()
    model.model.norm.weight.data[0] = torch.nan
    with served(own_code(model), chatty) as server:
        for temperature in (0, 1):
            with pytest.raises(openai.InternalServerError, match="NaN"):
                chat(server.client, "a", temperature=temperature)
