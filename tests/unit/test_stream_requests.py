"""What the proxy reads from a request, what it asks of a new engine, and how it fails."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fake_vllm import generation
from tests.relay import COMPLETE, STRICT, Relay, finished, protocols
from tests.streams import Answer
from tests.unit.test_stream_cuts import AGENT, ROUTES, answer, body_of, places
from vllm_supervisor.engines.openai import requests
from vllm_supervisor.engines.openai.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from vllm_supervisor.engines.openai.streams.message_chat import chats_for
from vllm_supervisor.engines.openai.streams.plain import PlainStream
from vllm_supervisor.engines.vllm.adapter import VllmAdapter
from vllm_supervisor.engines.vllm.api import VllmProxySupport
from vllm_supervisor.engines.vllm.logs.facts import gather_facts
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.proxy.core.sse import named_event
from vllm_supervisor.proxy.core.streams import Doubt, ReplyReader


def continuation(route, body, server, events=6):
    """Return the requests that go to the second engine."""
    relay = Relay(route, body, server)
    relay.run(places(route, body, server)[events])
    return relay.sent[1:]


@pytest.mark.parametrize(
    "field", [{"seed": 0}, {"frequency_penalty": 0.5}, {"bad_words": ["a b"]}], ids=str
)
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_only_complete_accepts_an_approximate_continuation(route, field):
    body = body_of(route, "abcdefghij" * 4) | field
    cut, strict = places(route, body, STRICT)[7], Relay(route, body)
    assert "resume setting is strict" in Answer.parse(route, strict.run(cut)).error["message"]
    assert strict.sent == [body]
    assert answer(route, body, COMPLETE, cut).text == "abcdefghij" * 4


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ({"echo": True}, "an echo"),
        ({"use_beam_search": True}, "beam search"),
        ({"vllm_xargs": {"a": 1}}, "a logits processor"),
        ({"include_reasoning": False}, "hidden reasoning"),
        ({"min_tokens": "9"}, "no integer"),
    ],
    ids=str,
)
def test_what_can_never_be_resumed_goes_to_the_engine_untouched(field, reason):
    relay = Relay(CHAT, body := body_of(CHAT) | field, COMPLETE)
    assert reason in Answer.parse(CHAT, relay.run(900)).error["message"]
    assert relay.sent == [body]


def test_each_choice_gets_the_seed_that_vllm_would_give_it():
    sent = continuation(CHAT, body_of(CHAT, n=3, seed=7), COMPLETE)
    assert [(body["n"], body["seed"]) for body in sent] == [(1, 7), (1, 8), (1, 9)]


@pytest.mark.parametrize(
    ("asked", "server", "left"),
    [
        (None, {}, None),
        (None, {"default_length": 30}, 25),
        (100, {"default_length": 30}, 95),
        (100, {"default_length": 30, "is_length_capped": True}, 25),
        (None, {"default_length": 30, "context": 20}, None),
    ],
)
def test_a_limit_of_the_server_applies_to_the_whole_answer(asked, server, left):
    body = body_of(CHAT, "abcdefghij" * 9, asked)
    (sent,) = continuation(CHAT, body, replace(STRICT, **server))
    assert sent["max_tokens"] == left


@pytest.mark.parametrize(("version", "asked"), [((0, 23, 0), None), ((0, 24, 0), 11)])
def test_a_null_length_keeps_the_meaning_that_its_vllm_gives_it(version, asked):
    body = body_of(COMPLETIONS, "abcdefghij" * 9, None)
    (sent,) = continuation(COMPLETIONS, body, replace(STRICT, version=version), events=5)
    assert sent["max_tokens"] == asked


def test_a_replayed_response_keeps_its_id_and_a_resumed_one_is_not_stored():
    body = body_of(RESPONSES, AGENT, store=True)
    (replayed,), (resumed,) = (continuation(RESPONSES, body, STRICT, count) for count in (4, 6))
    assert replayed == body | {"request_id": "reply"}
    assert resumed["store"] is False


@pytest.mark.parametrize("events", [2, 6], ids=["replayed", "begun again"])
def test_a_call_that_an_old_vllm_gives_only_in_the_final_response_is_kept(events):
    body, server = body_of(RESPONSES, AGENT), replace(COMPLETE, version=(0, 16, 0))
    relay = Relay(RESPONSES, body, server)
    first = Relay(RESPONSES, body).run()[: places(RESPONSES, body, server)[events]]
    ReplyReader(relay.subrequests()[0].codec).feed(first)
    relay.stream.rewind()
    end = {"type": "response.completed", "response": {"output": [{"type": "function_call"}]}}
    reader = ReplyReader(relay.subrequests()[0].codec)
    out = reader.feed(named_event(end)) + reader.accept()
    assert json.loads(out.rpartition(b"data: ")[2])["response"]["output"][-1] == {
        "type": "function_call"
    }


def test_a_servers_limit_and_penalty_are_read_from_its_log_and_its_flags():
    def server(line, *words):
        facts = {}
        gather_facts(facts, line, "")
        command = VllmAdapter().recognise(["vllm", "serve", "model", *words], {})
        found = VllmProxySupport().api(command, {}, Settings(), facts).server
        return found.default_length, found.is_length_capped, found.has_default_penalty

    line = "Default vLLM sampling parameters have been overridden by x: `{'max_tokens': 60, %s}`."
    assert server(line % "'presence_penalty': 0.0") == (60, False, False)
    assert server(line % "'presence_penalty': 1.5", "--generation-config=a") == (60, True, True)
    assert server("", '--override-generation-config={"max_new_tokens":9}') == (9, True, False)


@pytest.mark.parametrize("route", ROUTES)
def test_half_a_token_is_left_out_of_the_prompt_and_written_again(route):
    script = "Once upon a time there was a long story."
    body = body_of(route, script, stop=["never said"], tools=[{"input_schema": {}}])
    for cut in places(route, body, COMPLETE)[:-6]:
        relay = Relay(route, body, COMPLETE)
        assert Answer.parse(route, relay.run(cut)).text == script
        ids = relay.sent[-1].get("kv_transfer_params", {}).get("prompt_token_ids", [0])
        given = generation.spell(ids[ids.index(0) + 1 :])
        assert not given or script.startswith(given + " ")


def test_an_engine_that_keeps_writing_another_word_gets_the_half_at_last(monkeypatch):
    body = body_of(MESSAGES, "Once upon a time there was", stop=["never said"])
    cut, events = places(MESSAGES, body, STRICT)[4], protocols.events

    def with_another_first_word(route, *more):
        reply = b"".join(events(route, *more))
        return [reply.replace(b'"content":"O', b'"content":"A') if route == CHAT else reply]

    monkeypatch.setattr(protocols, "events", with_another_first_word)
    relay = Relay(MESSAGES, body)
    assert Answer.parse(MESSAGES, relay.run(cut)).text == "Once upon a time there was"
    assert len(relay.sent) == 1 + 8 + 1


def test_a_message_that_the_client_began_is_extended():
    body = body_of(CHAT, "Once upon a time there was", continue_final_message=True)
    body["messages"].append({"role": "assistant", "content": "Once"})
    (sent,) = continuation(CHAT, body, replace(COMPLETE, version=(0, 20, 0)), events=4)
    assert sent["messages"][1:] == [{"role": "assistant", "content": "Once upon"}]


@pytest.mark.parametrize("route", ROUTES)
def test_the_error_names_what_the_new_engine_said(route):
    relay = Relay(route, body := body_of(route, AGENT), COMPLETE)

    async def post(route, body):
        return 404, b'{"error":{"message":"The model `a` does not exist."}}'

    relay.post = post
    error = Answer.parse(route, relay.run(places(route, body, COMPLETE)[6])).error
    assert error["message"].endswith("status 404: The model `a` does not exist.")


def test_a_prompt_that_comes_out_differently_as_a_chat_is_not_continued():
    relay = Relay(MESSAGES, body := body_of(MESSAGES, AGENT), COMPLETE)

    async def post(route, body):
        return 200, b'{"prompt_token_ids":[1,0]}'

    relay.post = post
    error = Answer.parse(MESSAGES, relay.run(places(MESSAGES, body, COMPLETE)[6])).error
    assert "could not be made again" in error["message"]


def test_an_agents_history_becomes_the_chat_that_vllm_makes_of_it():
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"é": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "2"}]}
    request = {
        "system": [{"text": "x-anthropic-billing-header: 1"}, {"text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": " Go on."},
        ],
    }
    inline, merged = (chat["messages"] for chat in chats_for(request))
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"\\u00e9": 1}'}}
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "2"},
    ]
    assert inline == [{"role": "system", "content": "Be brief."}, *turns, request["messages"][-1]]
    assert merged == [{"role": "system", "content": "Be brief. Go on."}, *turns]


def chunk(ids, **delta):
    return generation.sse({"choices": [{"index": 0, "delta": delta, "token_ids": ids}]})


def head(ids):
    choice = {"index": 0, "delta": {"role": "assistant"}}
    return generation.sse({"choices": [choice], "prompt_token_ids": ids})


def resumed(first_reply, words, **fields):
    """Return the second engine's subrequest. Each id stands for one of the words."""
    relay = Relay(CHAT, body_of(CHAT) | fields)
    ReplyReader(relay.subrequests()[0].codec).feed(first_reply)
    relay.stream.rewind()

    async def post(route, body):
        return 200, json.dumps({"prompt": "".join(words[i] for i in json.loads(body)["tokens"])})

    (subrequest,) = finished(relay.stream.subrequests(post))
    return subrequest


def test_white_space_that_a_reasoning_parser_kept_back_is_sent():
    subrequest = resumed(head([0]) + chunk([1], reasoning="So."), ["Hi", "So.\n\n"])
    out = ReplyReader(subrequest.codec).feed(head([0, 1]) + chunk([2], reasoning="Next"))
    assert json.loads(out[6:])["choices"][0]["delta"] == {"reasoning": "\n\nNext"}


def test_a_seam_comes_before_the_mark_of_a_tool_call_that_the_parser_holds_back():
    first, words = head([0]) + chunk([1, 2, 3], content="\n"), ["Hi", "\n", "<tool_call>", "\n"]
    body = json.loads(resumed(first, words, tools=[{}]).body)
    assert body["kv_transfer_params"]["prompt_token_ids"] == [0, 1]


@pytest.mark.parametrize("route", ROUTES)
def test_an_error_of_a_live_engine_does_not_let_half_a_call_out(route):
    relay = Relay(route, body := body_of(route, AGENT), COMPLETE)
    reader = ReplyReader(relay.subrequests()[0].codec)
    reply = Relay(route, body, STRICT).run()
    out = reader.feed(reply[: reply.index(b"\n\n", reply.index(b"find")) + 2])
    assert relay.stream.held_bytes > 0
    out += reader.feed(b'event: error\ndata: {"type":"error","error":{}}\n\n')
    assert reader.doubt is Doubt.ERROR
    assert b"find" not in out + reader.accept()


def test_two_uploads_of_one_file_are_one_request():
    forms = (b"--%s\r\n\r\nsound\r\n--%s--" % (mark, mark) for mark in (b"one", b"two"))
    read = (requests.read("POST", "/v1/audio/transcriptions", form, STRICT) for form in forms)
    assert len({request.info for request in read}) == 1


def test_a_long_history_is_read_and_a_body_of_countless_values_is_not():
    history = [{"role": "user", "content": "x, {y} " * 1000}] * 1000
    long = Relay(CHAT, body_of(CHAT) | {"messages": history[:400]})
    assert long.stream.why_not_resumable is None
    assert "too many" in Relay(CHAT, body_of(CHAT, more=[[]] * 600_000)).stream.why_not_resumable


@pytest.mark.parametrize(
    ("fields", "may_replay"),
    [
        ({"store": True}, True),
        ({"tools": [{"type": "function"}, {"type": "custom"}, {"type": "namespace"}]}, True),
        ({"tools": [{"type": "mcp"}]}, False),
        ({"background": True}, False),
    ],
)
def test_a_response_is_replayed_unless_it_has_effects(fields, may_replay):
    assert Relay(RESPONSES, body_of(RESPONSES) | fields).info.may_replay is may_replay


KEYS = ["content", "type", "text", "format", "output", "role"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
)
NAMES = ["messages", "input", "prompt", "stop", "n", "tools", "max_tokens", "min_tokens", "text"]
NAMES += ["stream_options", "tool_choice", "response_format", "output_config", "seed"]


@given(st.dictionaries(st.sampled_from(NAMES), JSON), st.sampled_from([*ROUTES, COMPLETIONS]))
def test_no_body_breaks_the_reading_and_none_of_its_text_is_in_the_shape(fields, route):
    relay = Relay(route, body := fields | {"stream": True, "private": "private \ud800"}, COMPLETE)
    relay.subrequests()
    assert "private" not in relay.info.shape
    assert relay.sent[0].items() >= body.items()


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_only_what_the_model_generated_counts_as_progress(route):
    relay = Relay(route, body_of(route, "abcde"))
    relay.run()
    assert relay.stream.tokens == len(generation.split("abcde"))


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    "lines",
    [
        [b'data:{ "error": {}}'],
        [b'data: {"choices": [{"finish_reason" : "abort"}]}'],
        [b"id: 7", b"event:error", b"data: {}"],
    ],
)
def test_an_error_is_seen_however_its_event_is_spaced_and_cut(lines, line_end):
    stream = PlainStream(b"", "no")
    reader, data = ReplyReader(stream), line_end.join([*lines, b"", b""])
    assert b"".join(reader.feed(bytes([byte])) for byte in data) == b""
    assert (reader.doubt, stream.has_shown) == (Doubt.ERROR, False)
