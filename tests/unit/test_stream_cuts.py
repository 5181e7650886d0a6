"""A stream that is cut anywhere reaches its client as if it had not been, or ends in an error."""

import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fake_vllm import generation
from tests.marks import slow
from tests.relay import COMPLETE, STRICT, Relay, protocols
from tests.streams import Answer, Received, read_choice
from vllm_supervisor.engines.openai.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from vllm_supervisor.proxy.core.streams import ReplyReader, SeamError

ROUTES = [CHAT, MESSAGES, RESPONSES]
OLD = replace(COMPLETE, version=(0, 20, 0))
CALLS = '<call>find {"q":"é"}</call><call>add {"n":1}</call>'
AGENT = f"<think>Hm, 你好.</think>So 🙂 ok.{CALLS}"
JSON = '<think>Hm, a list.</think>{"a":[1,"é"]}'
STRUCTURED = {
    CHAT: {"response_format": {"type": "json_object"}},
    MESSAGES: {"output_config": {"format": {"schema": {"type": "object"}}}},
    RESPONSES: {"text": {"format": {"type": "json_object"}}},
}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    MESSAGES: {"type": "image", "source": {"data": ""}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
}


def body_of(route, script=None, length=200, stop=None, image=False, **more):
    text = f"say:{script}" if script else "Hi"
    content = [{"type": "text", "text": text}, IMAGES[route]] if image else text
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": length}
    if script and "<call>" in script:
        body["tools"] = [{"type": "function", "name": "find", "input_schema": {}}]
    if route == RESPONSES:
        body["input"], body["max_output_tokens"] = body.pop("messages"), body.pop("max_tokens")
    elif route == COMPLETIONS:
        body["prompt"] = body.pop("messages")[0]["content"]
    if stop:
        body["stop_sequences" if route == MESSAGES else "stop"] = stop
    return body | {"stream": True, "stream_options": {"include_usage": True}} | more


def answer(route, body, server, *cuts, **engine):
    data = Relay(route, body, server, **engine).run(*cuts)
    assert b'token_ids":[' not in data
    return Answer.parse(route, data)


def size_of(route, body, server, **engine):
    relay = Relay(route, body, server, **engine)
    relay.run()
    return relay.reply_bytes


def places(route, body, server, **engine):
    """Where the first engine's events end. A cut inside an event is the same as one before it."""
    relay, ends = Relay(route, body, server, **engine), [0]
    (subrequest,) = relay.subrequests()
    for event in generation_events(route, subrequest.body, engine):
        ends.append(ends[-1] + len(event))
    return ends


def generation_events(route, body, engine):
    return protocols.events(route, json.loads(body), "reply", **engine)


def without_count(got):
    """Text that is tokenized again, or a stop string at the seam, changes the count a little."""
    return replace(got, usage=got.usage and got.usage[0])


@pytest.mark.parametrize("route", [*map(slow, ROUTES), COMPLETIONS])
def test_a_cut_at_every_byte(route):
    body = body_of(route, length=9) if route == COMPLETIONS else body_of(route, AGENT)
    unbroken = answer(route, body, COMPLETE)
    assert unbroken.error is None
    assert len(unbroken.calls) == 2 * (route != COMPLETIONS)
    for cut in range(size_of(route, body, COMPLETE)):
        got = answer(route, body, COMPLETE, cut)
        assert same_but_for_second_reasoning(route, got, unbroken), cut


def same_but_for_second_reasoning(route, got, unbroken):
    """In Responses, a cut at the very end of the reasoning looks like a parser that is lost."""
    twice = replace(unbroken, reasoning="\n\n".join([unbroken.reasoning] * 2))
    return got == unbroken or (route == RESPONSES and got == twice)


@pytest.mark.parametrize("route", ROUTES)
def test_two_cuts_between_any_events(route):
    body = body_of(route, '<think>Hm é</think>So 🙂<call>f {"a":1}</call>')
    unbroken, ends = answer(route, body, COMPLETE), places(route, body, COMPLETE)
    for first in ends:
        for second in range(0, ends[-1], 90):  # Every event is longer than this.
            got = answer(route, body, COMPLETE, first, second)
            assert got.reasoning.endswith(unbroken.reasoning)
            assert replace(got, reasoning="") == replace(unbroken, reasoning=""), (first, second)
            assert route == RESPONSES or got.reasoning == unbroken.reasoning


PIECES = st.tuples(st.integers(0, 50), st.integers(1, 12)).map(
    lambda place: (generation.TEXT * 2)[place[0] : sum(place)]
)
CUTS = st.lists(st.integers(0, 4000), max_size=5)


@settings(max_examples=300)
@given(
    st.sampled_from([CHAT, COMPLETIONS, MESSAGES]),
    st.lists(PIECES | st.sampled_from(["HiZoë", "absent"]), max_size=3),
    st.booleans(),
    CUTS,
    st.integers(1, 4),
)
def test_many_cuts_with_any_stop_strings(route, stops, shown, cuts, stride):
    body = body_of(route, generation.TEXT * 2, stop=stops)
    body["include_stop_str_in_output"] = shown and route != MESSAGES
    got, unbroken = (answer(route, body, STRICT, *each, stride=stride) for each in (cuts, []))
    assert got == unbroken if not stops else without_count(got) == without_count(unbroken)


@settings(max_examples=300)
@given(st.sampled_from(ROUTES), st.booleans(), st.booleans(), CUTS, st.integers(1, 4))
def test_many_cuts_never_give_half_a_call_or_half_of_a_json_answer(
    route, is_json, has_stop, cuts, stride
):
    body = body_of(route, JSON if is_json else AGENT, stop=["never said"] * has_stop)
    body |= STRUCTURED[route] if is_json else {}
    got, unbroken = (answer(route, body, COMPLETE, *each, stride=stride) for each in (cuts, []))
    assert got.reasoning.endswith(unbroken.reasoning)
    assert without_count(replace(got, reasoning="")) == without_count(
        replace(unbroken, reasoning="")
    )


@pytest.mark.parametrize("output", ['{"é":[1,2,3,4,5,6,7,8,9]}', CALLS], ids=["JSON", "calls"])
@pytest.mark.parametrize("more", [{}, {"logprobs": True}, {"stop": ["zz"]}], ids=str)
def test_a_cut_in_held_output_leaves_the_reasoning_whole_however_tokens_are_merged(output, more):
    """A busy engine puts several tokens in a chunk, such as the end of the reasoning and more."""
    body = body_of(CHAT, f"<think>Hm, a list.</think>{output}", **more)
    body |= {} if output is CALLS else STRUCTURED[CHAT]
    unbroken = without_count(answer(CHAT, body, COMPLETE))
    for first, later in itertools.product(range(1, 7), repeat=2):
        relay = Relay(CHAT, body, COMPLETE, stride=first)
        before_the_finish = places(CHAT, body, COMPLETE, stride=first)[-4]
        assert not relay.ask_engine(before_the_finish)
        assert Received.parse(relay.out).text == ""
        relay.engine = {"stride": later}
        got = Answer.parse(CHAT, relay.run(0))  # The second engine dies before its first token.
        assert without_count(got) == unbroken, (first, later)


def chunk_of(tokens, delta):
    ids = [token for text in tokens for token in generation.split(text)]
    return generation.sse({"choices": [{"delta": delta, "token_ids": ids}]})


def after_held_json(first, second):
    """Return the client's text after the chunks of two engines. A chunk is tokens and a delta."""
    relay = Relay(CHAT, body_of(CHAT, JSON) | STRUCTURED[CHAT], COMPLETE)

    def reply(opening, chunks):
        (subrequest,) = relay.subrequests()
        return ReplyReader(subrequest.codec).feed(opening + b"".join(chunk_of(*c) for c in chunks))

    role = generation.sse({"prompt_token_ids": [0], "choices": [{"delta": {"role": "assistant"}}]})
    out = reply(role, [(["<think>", "Hm"], {"reasoning": "Hm"}), *first])
    relay.stream.rewind()
    out += reply(b"", second)
    return Received.parse(out + relay.stream.release()).text


ONE_BY_ONE = [(["\n"], {}), (["</think>"], {}), (["{"], {"content": "{"})]
MERGED = [(["\n", "</think>", "{"], {"reasoning": "\n", "content": "{"})]


@pytest.mark.parametrize("first", [ONE_BY_ONE, MERGED], ids=["one by one", "merged"])
@pytest.mark.parametrize(
    "second",
    [
        [(["\n", "</think>", "[é"], {"content": "[é"})],
        [(["</think>", "[é"], {"content": "[é"})],
        [(["\n"], {}), (["</think>", "[é"], {"content": "[é"})],
    ],
    ids=["with white space", "without it", "after it"],
)
def test_the_answer_may_come_in_one_chunk_with_the_mark_that_an_earlier_engine_wrote(first, second):
    assert after_held_json(first, second) == "[é"


@pytest.mark.parametrize(
    ("mark", "tokens", "text"),
    [
        (["</think>"], [" Or no."], " Or no."),
        (["</think>"], ["No.", "</think>", "{"], "No.{"),
        (["</think>"], ["</think>", "{"], "</think>{"),
        (["</", "end>"], ["</", "b> is wrong"], "</b> is wrong"),
    ],
    ids=["more reasoning", "reasoning and the mark", "the mark as text", "a part of the mark"],
)
def test_a_parser_that_is_lost_is_noticed_where_an_earlier_engine_wrote_the_mark(
    mark, tokens, text
):
    with pytest.raises(SeamError):
        after_held_json([(mark, {}), (["{"], {"content": "{"})], [(tokens, {"content": text})])


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
@pytest.mark.parametrize("length", [7, 18])
def test_the_limit_applies_to_the_whole_answer(route, length):
    body = body_of(route, "abcdefghij" * 9, length)
    unbroken = answer(route, body, STRICT)
    assert unbroken.usage[1] == length
    for cut in places(route, body, STRICT):
        assert answer(route, body, STRICT, cut) == unbroken


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("script", [AGENT, JSON], ids=["a call", "structured output"])
def test_strict_changes_no_stream_and_says_why_it_cannot_go_on(route, script):
    body = body_of(route, script) | (STRUCTURED[route] if script is JSON else {})
    unbroken, reasons = answer(route, body, STRICT), []
    for cut in places(route, body, STRICT):
        got = answer(route, body, STRICT, cut)
        if got.error:
            assert got.error["code"] == "cannot_continue"
            assert unbroken.text.startswith(got.text)
        else:
            assert got == unbroken
        reasons.append(got.error and got.error["message"].partition("continued: ")[2])
    what = "a tool call" if script is AGENT else "structured output"
    assert reasons[:6] == [None] * 6
    assert f"{what} was under way, and the supervisor's resume setting is strict." in reasons


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("why", ["old vLLM", "an image", "ids are ignored"])
def test_without_ids_complete_continues_the_final_message_and_strict_says_why_not(route, why):
    body = body_of(
        route, f"<think>Hm, so.</think>One two,\n\nthree 🙂.{CALLS}", image=why == "an image"
    )
    if (route, why) == (RESPONSES, "old vLLM"):  # With tools, it could stream a call as text.
        del body["tools"]
    server, engine = OLD if why == "old vLLM" else COMPLETE, {"honours_ids": why == "an image"}
    unbroken, ends = answer(route, body, server), places(route, body, server)
    for cut in ends:
        got = answer(route, body, server, cut, 700, **engine)
        assert got.reasoning.endswith(unbroken.reasoning)
        assert without_count(replace(got, reasoning="")) == without_count(
            replace(unbroken, reasoning="")
        )
    refused = answer(route, body, replace(server, is_complete=False), ends[8], **engine)
    assert refused.error["message"].endswith("resume setting is strict.")


@pytest.mark.parametrize("route", ROUTES)
def test_reasoning_never_turns_into_the_answer(route):
    body = body_of(route, "<think>A 🙂 secret 你好 thought.</think>The answer.")
    for cut in places(route, body, STRICT)[5:11]:
        strict = answer(route, body, STRICT, cut, keeps_place=False)
        assert (strict.text, "lost its place" in strict.error["message"]) == ("", True)
        complete = answer(route, body, COMPLETE, cut, keeps_place=False)
        assert complete.reasoning == f"{strict.reasoning}\n\nA 🙂 secret 你好 thought."
        assert complete.text == "The answer."


@pytest.mark.parametrize("server", [STRICT, COMPLETE], ids=["strict", "complete"])
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(
    "more", [{}, {"logprobs": True}, {"logprobs": True, "stop": ["x" * 30]}], ids=str
)
def test_no_seam_repeats_text_or_falls_inside_the_name_of_a_tool(server, stride, more):
    script = 'n=1000000000000\n<call>get_the_current_weather_forecast {"q":"x"}</call>'
    body = body_of(CHAT, script) | more
    for cut in places(CHAT, body, server, stride=stride):
        got = answer(CHAT, body, server, cut, stride=stride)
        assert "n=1000000000000\n".startswith(got.text)
        assert got.calls == [["get_the_current_weather_forecast", '{"q":"x"}']] or (
            got.error and server is STRICT
        )


@pytest.mark.parametrize("route", ROUTES)
def test_gpt_oss_can_only_reason_again(route):
    body, server = body_of(route, AGENT), replace(COMPLETE, is_gpt_oss=True)
    ends = places(route, body, server)
    assert answer(route, body, server, ends[6]).calls == answer(route, body, server).calls
    assert "middle of a message" in answer(route, body, server, ends[-8]).error["message"]


@pytest.mark.parametrize(
    ("route", "more"),
    [(CHAT, {"n": 3}), (COMPLETIONS, {"n": 2, "prompt": ["say:Short é.", "Hi"]})],
    ids=["choices", "a batch"],
)
def test_each_choice_is_continued_by_itself(route, more):
    body = body_of(route, AGENT, length=40 if route == CHAT else 9) | more

    def choices(*cuts):
        chunks = Received.parse(Relay(route, body, COMPLETE).run(*cuts)).chunks
        return [read_choice(chunks, index) for index in range(3 if route == CHAT else 4)]

    unbroken = choices()
    for cut in places(route, body, COMPLETE):
        assert choices(cut) == choices(cut, 600) == unbroken


def test_a_client_that_asked_for_ids_and_logprobs_gets_each_once():
    body = body_of(COMPLETIONS, length=30, return_token_ids=True, logprobs=0)

    def tokens(*cuts):
        got = Received.parse(Relay(COMPLETIONS, body).run(*cuts))
        assert got.text == generation.whole_text(body)
        assert sum(bool(choice.get("prompt_token_ids")) for choice in got.choices) == 1
        return [(choice["token_ids"], choice["logprobs"]) for choice in got.choices]

    for cut in places(COMPLETIONS, body, STRICT):  # Some are in the middle of a character.
        assert tokens(cut) == tokens(cut, 900) == tokens()


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_until_a_break_the_client_gets_the_engines_own_bytes(route):
    relay = Relay(route, body_of(route, AGENT), COMPLETE)
    assert relay.run() == b"".join(generation_events(route, json.dumps(relay.sent[0]), {}))
