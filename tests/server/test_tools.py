"""Tool calling and `response_format`, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from fixtures.loopback_server import run_server
from fixtures.tiny_models import make_model
from fixtures.tool_templates import make_tool_tokenizer
from pydantic import BaseModel

from regraft import ProxyModel
from regraft.proxy.model import get_runtime

MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMAS = {
    "get": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Pisa"]}}, "required": ["city"]},
    "get_all": {"type": "object", "properties": {"limit": {"type": "integer", "minimum": 1, "maximum": 9}}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
# A bias on one of these makes a random model begin a call.
MARKER_TOKENS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]"}


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    is_spam: bool


@pytest.fixture(scope="module", params=["hermes", "llama", "mistral", "none"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(family):
    return make_tool_tokenizer(family)


@pytest.fixture(scope="module")
def create_chat(tokenizer, tmp_path_factory):
    path = make_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, max_position_embeddings=2048)
    runtime = get_runtime(ProxyModel.from_pretrained(path, dtype="float32", device="cpu"))
    with run_server({"model": runtime}) as server:

        def create(**options):
            defaults = {"model": "model", "messages": MESSAGES, "tools": TOOLS, "seed": 0, "max_tokens": 400}
            return server.openai.chat.completions.create(**defaults | options)

        yield create


def get_calls(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def test_required_call_and_its_result_make_a_round_trip(create_chat):
    response = create_chat(tool_choice="required", parallel_tool_calls=False, n=4)
    openai.types.chat.ChatCompletion.model_validate(response.model_dump())
    for choice in response.choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        [(name, arguments)] = get_calls(choice.message)
        jsonschema.validate(json.loads(arguments), SCHEMAS[name] | {"additionalProperties": False})

    message = response.choices[0].message
    prompt_token_counts = []
    for result in ("1", "12345"):
        messages = [*MESSAGES, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
        prompt_token_counts.append(create_chat(messages=messages, max_tokens=1).usage.prompt_tokens)
    assert prompt_token_counts[1] == prompt_token_counts[0] + 4
    assert create_chat(messages=messages, max_tokens=4, tool_choice="none").choices[0].message.tool_calls is None


@pytest.mark.parametrize(
    "tool_choice",
    [TOOLS[0], {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}],
    ids=["named", "allowed_tools"],
)
def test_tool_choice_restricts_the_function(tool_choice, create_chat):
    response = create_chat(tool_choice=tool_choice, n=4, parallel_tool_calls=tool_choice["type"] == "function")
    assert [[name for name, _ in get_calls(choice.message)] for choice in response.choices] == [["get"]] * 4


def test_streamed_calls_concatenate_to_the_whole_response(create_chat, family):
    options = {"tool_choice": "required", "n": 4, "max_tokens": 200}
    expected = create_chat(**options).choices
    calls = [{} for _ in expected]
    finish_reasons = {}
    for chunk in create_chat(stream=True, **options):
        [choice] = chunk.choices
        finish_reasons[choice.index] = choice.finish_reason
        for delta in choice.delta.tool_calls or []:
            is_first_delta = delta.index not in calls[choice.index]
            assert bool(delta.id) == bool(delta.function.name) == is_first_delta
            name, arguments = calls[choice.index].get(delta.index, (delta.function.name, ""))
            calls[choice.index][delta.index] = (name, arguments + delta.function.arguments)
    for choice in expected:
        assert list(calls[choice.index].values()) == get_calls(choice.message)
        assert finish_reasons[choice.index] == choice.finish_reason
    assert (max(map(len, calls)) > 1) == (family != "llama")


def test_auto_allows_text_or_a_valid_call(create_chat, family, tokenizer):
    [choice] = create_chat(max_tokens=8).choices
    assert choice.message.content
    assert choice.message.tool_calls is None

    if family in MARKER_TOKENS:
        logit_bias = {str(tokenizer.convert_tokens_to_ids(MARKER_TOKENS[family])): 5}
        choices = create_chat(logit_bias=logit_bias, parallel_tool_calls=False, n=4).choices
        assert any(choice.message.content and choice.finish_reason == "tool_calls" for choice in choices)


def test_tools_with_a_response_format_give_a_call_or_valid_content(create_chat):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["a", {"name": "b"}]}}}
    choices = create_chat(response_format=response_format, parallel_tool_calls=False, n=16, temperature=2).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        assert choice.message.tool_calls or json.loads(choice.message.content) in ("a", {"name": "b"})


def test_response_format_is_parsed_by_the_client(server):
    options = {"model": "tuned", "messages": MESSAGES, "seed": 0}
    assert isinstance(
        server.openai.chat.completions.parse(response_format=Review, **options).choices[0].message.parsed, Review
    )
    [choice] = server.openai.chat.completions.create(extra_body={"choices": ["yes", "no"]}, **options).choices
    assert choice.message.content in ("yes", "no")


def test_json_mode_gives_an_object(server, model):
    logit_bias = {str(model.tokenizer.encode(character)[0]): 5 for character in '"}'}
    response = server.openai.chat.completions.create(
        model="tuned", messages=MESSAGES, response_format={"type": "json_object"}, logit_bias=logit_bias, seed=0, n=4
    )
    assert [type(json.loads(choice.message.content)) for choice in response.choices] == [dict] * 4


def test_unenforceable_schema_is_an_error_only_if_strict(server):
    tags = {"type": "array", "uniqueItems": True, "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    function = {"name": "tag", "parameters": {"properties": {"tags": tags}, "required": ["tags"]}}
    tool = {"type": "function", "function": function}
    options = {"model": "tuned", "messages": MESSAGES, "tools": [tool], "tool_choice": tool}
    assert get_calls(server.openai.chat.completions.create(**options).choices[0].message) == [("tag", '{"tags": [1]}')]
    function["strict"] = True
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.openai.chat.completions.create(**options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "required"}, "no function to call"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "get_all, which is not in `tools`"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS * 65}, "the limit is 128"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "`tools`"),
        ({"tools": TOOLS[:1], "regex": "a"}, "`regex` can't be combined with `tools`"),
        ({"response_format": {"type": "json_schema"}}, "needs"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "Invalid type"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "can't be combined"),
    ],
)
def test_invalid_request_is_refused(fields, message, server):
    response = server.request("/v1/chat/completions", {"model": "tuned", "messages": MESSAGES} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
