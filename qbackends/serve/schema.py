"""The bodies of OpenAI's requests, as far as they can be honoured. Anything else is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from .refusal import Refusal

Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Tokens = Annotated[list[int], Field(fail_fast=True)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else _as_list(value)


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _trim(cls, given: Any) -> Any:
        """Clients send null for what they do not set. Of unknown fields, one is enough to name."""
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        names = [name for name, value in given.items() if value is not None]
        unknown = [name for name in names if name not in known]
        return {name: given[name] for name in [*(n for n in names if n in known), *unknown[:1]]}


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Fields):
    """What both kinds of completion take."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Annotated[list[Text], Field(max_length=16), BeforeValidator(_as_list)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    user: Annotated[str, Field(max_length=1024)] = ""


class CompletionBody(Body):
    prompt: Annotated[
        list[str | Tokens], Field(min_length=1, fail_fast=True), BeforeValidator(_as_prompts)
    ]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None
    """A client that has put a call together from a stream may leave this in."""


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = (
        None
    )
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []


class Function(Fields):
    name: Text
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: Literal[False] = Field(False, exclude=True)


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ResponseFormat(Fields):
    type: Literal["text"]


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    response_format: ResponseFormat | None = None
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = ["text"]
    store: Literal[False] = False


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"The body is not JSON in UTF-8 ({error}).") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as errors:
        first = errors.errors(include_url=False, include_input=False)[0]
    # The location also names the member of a union that was tried, which means nothing to a client.
    steps = [first["loc"][0], *(s for s in first["loc"][1:] if s not in _UNION_MEMBERS)]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in steps)[1:]
    cause = first["msg"][0].lower() + first["msg"][1:]
    match first["type"]:
        case "missing":
            raise Refusal(f"The request needs '{param}'.", param, "missing_required_parameter")
        case "extra_forbidden":
            message = f"This server cannot honour '{param}'. Leave it out."
            raise Refusal(message, param, "unsupported_parameter")
        case "literal_error":
            message = f"This server cannot honour that value of '{param}': the {cause}."
            raise Refusal(message, param, "unsupported_value")
        case "string_type" if steps[0] == "prompt":
            param, cause = "prompt", "it should be a text, a list of tokens, or a list of either"
        case "model_type":
            cause = "input should be an object"
    raise Refusal(f"'{param}' is invalid: {cause}.", param, "invalid_value")


_UNION_MEMBERS = ("str", "list[int]", "[key]")
