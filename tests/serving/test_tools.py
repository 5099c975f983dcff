"""Tool calls, in each form that chat templates write them. The model is told what to say."""

import json

import openai
import pytest

from api import NAME, chat, served, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}},
        },
    }
]
ARGUMENTS = {"city": "Zürich", "days": 2}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
EACH = "{% for call in message.tool_calls %}BODY{% endfor %}"
# For each form: the family, how the template writes a message's calls, and one call by the model.
FORMS = {
    "tags": ("llama", "<tool_call>\n{{ call.function | tojson }}\n</tool_call>", TAGGED),
    "tags that only the instructions show": ("llama", "", TAGGED),
    "bare JSON": (
        "llama",
        '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments|tojson }}}',
        CALL.replace("arguments", "parameters"),
    ),
    "a list after a control token": (
        "llama",
        "[TOOL_CALLS] [{{ call.function | tojson }}]",
        f"[TOOL_CALLS] [{CALL}]",
    ),
    "a family that transformers knows": ("qwen2", "{{ call.function | tojson }}", TAGGED),
}


def template(calls):
    return (
        "{% if tools %}Put calls in <tool_call></tool_call>: {{ tools | tojson }}\n{% endif %}"
        "{% if brief %}Be brief.{% endif %}{# It may <think>. #}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        + EACH.replace("BODY", calls)
        + "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.fixture
def serve(chat_model, chatty, dictate):
    def start(form):
        family, calls, _ = FORMS[form]
        chatty.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
        chatty.add_tokens(["<tool_call>", "<think>"])
        chatty.chat_template = template(calls)
        return dictate(model := chat_model(family)), served(model, chatty)

    return start


def both_ways(server, say, text, **fields):
    """The choice when the model says ``text``, once it is known that a stream gives the same."""
    fields = {"tools": TOOLS, "max_tokens": 400} | fields
    say(text)
    (whole,) = chat(server.client, "a", **fields).choices
    say(text)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(server.client, "a", stream=True, **fields):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert (streamed.message.content or "") == (whole.message.content or "")
    assert (calls_of(streamed), streamed.finish_reason) == (calls_of(whole), whole.finish_reason)
    return whole


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("form", FORMS)
def test_a_call_and_its_result(form, serve, chatty):
    say, starting = serve(form)
    with starting as server:
        choice = both_ways(server, say, FORMS[form][2])
        assert calls_of(choice) == [("weather", ARGUMENTS)]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Wet"}
        say("Take a coat.")
        history = [*user("a"), choice.message, result]
        (last,) = chat(server.client, history, tools=TOOLS, max_tokens=40).choices
        assert (last.message.content, last.finish_reason) == ("Take a coat.", "stop")
        prompt = chatty.decode(server.responder.prefixes.entries[-1].tokens.tolist())
        if "<tool_call>" in FORMS[form][2] and form != "a family that transformers knows":
            tokens = server.responder.prefixes.entries[-1].tokens.tolist()
            assert tokens.count(chatty.convert_tokens_to_ids("<tool_call>")) == 2
        for part in ("The weather in a city.", '{"city": "Zürich", "days": 2}', "tool\nWet"):
            assert part in prompt


def test_text_and_several_calls(serve):
    say, starting = serve("tags")
    text = f"Let me <look>.\n{TAGGED}\n{TAGGED}"
    with starting as server:
        choice = both_ways(server, say, text)
        assert (choice.message.content, len(calls_of(choice))) == ("Let me <look>.", 2)
        assert len({call.id for call in choice.message.tool_calls}) == 2
        single = both_ways(server, say, text, parallel_tool_calls=False)
        assert (len(calls_of(single)), single.finish_reason) == (1, "tool_calls")
        assert both_ways(server, say, f"So\n{TAGGED} then").message.content == "So\nthen"
        refused = both_ways(server, say, text, tool_choice="none")
        assert (refused.message.content, calls_of(refused)) == (text, [])


@pytest.mark.parametrize("form", ["tags", "bare JSON", "a family that transformers knows"])
def test_what_is_not_a_good_call_stays_text(form, serve):
    good = FORMS[form][2]
    say, starting = serve(form)
    with starting as server:
        broken = [good.replace(*pair) for pair in [("weather", "wether"), (":", ";"), ("2", "NaN")]]
        for text in (*broken, "So: " + good[:25]):
            choice = both_ways(server, say, text)
            assert (choice.message.content, choice.finish_reason) == (text, "stop")
            assert not calls_of(choice)


@pytest.mark.parametrize("form", ["tags", "a family that transformers knows"])
def test_reasoning_has_its_own_field(form, serve):
    say, starting = serve(form)
    with starting as server:
        mused = both_ways(server, say, f"<think>Not {TAGGED}.</think>Hello")
        assert (mused.message.content, calls_of(mused)) == ("Hello", [])
        message = both_ways(server, say, "<think>Hm.</think>\n\nYes, so.", tools=None).message
        assert (message.reasoning_content, message.content) == ("Hm.", "Yes, so.")


def test_a_tokenizers_own_response_template(serve, chatty):
    call = {"name": "{name}", "arguments": "{content}"}
    chatty.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "content": {},
            "tool_calls": {
                "open_pattern": r"@(?P<name>\w+)",
                "close": ";",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": call},
            },
        },
    }
    say, starting = serve("tags")
    with starting as server:
        assert calls_of(both_ways(server, say, '@weather{"days": 2};')) == [
            ("weather", {"days": 2})
        ]


def test_what_a_model_with_tools_still_refuses(chat_model, chatty):
    chatty.chat_template = template("{{ call.function.name }}({{ call.function.arguments.place }})")
    with served(chat_model(), chatty) as server:
        with pytest.raises(openai.BadRequestError, match=r"'tools'.*response_template"):
            chat(server.client, "a", tools=TOOLS)
        strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
        with pytest.raises(openai.BadRequestError, match=r"tools\[0\]\.function\.strict"):
            chat(server.client, "a", tools=strict)


def test_a_templates_own_variables(serve):
    with serve("tags")[1] as server:
        plain, brief = (
            chat(server.client, "a", NAME, extra_body={"chat_template_kwargs": {"brief": is_on}})
            for is_on in (False, True)
        )
        assert brief.usage.prompt_tokens - plain.usage.prompt_tokens == len("Be brief.")
