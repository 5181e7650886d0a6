"""A model with one answer, streamed as vLLM streams: ids at once, and text once it is safe.

A token is up to three bytes, so characters are split between tokens. Id 0 ends a prompt.
"""

import itertools
import json

TEXT = "Zoë said: 你好, wörld 🙂🙂! The end is near, nearer, néarest… "
_SIZES = itertools.cycle([2, 3, 1, 3, 2])
_BYTES = iter((TEXT * 2000).encode())
ANSWER = [
    int.from_bytes(b"\1" + bytes(itertools.islice(_BYTES, next(_SIZES))), "big")
    for _ in range(50_000)
]


def tokenize(text):
    return [256 + byte for byte in text.encode()] + [0]


def spell(ids):
    return b"".join(i.to_bytes(4, "big").lstrip(b"\0")[1:] for i in ids).decode(errors="replace")


def prompt_of(body, honours_ids=True):
    if "messages" not in body:
        return body["prompt"] if isinstance(body["prompt"], list) else tokenize(body["prompt"])
    given = honours_ids and (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
    return given or tokenize(json.dumps(body["messages"][-1]["content"]))


def steps(body, prompt, stride=1):
    """Each step's ids, text, finish reason and stop string."""
    stops, shown = body.get("stop") or [], body.get("include_stop_str_in_output")
    kept_back = 0 if shown else max(map(len, stops), default=1) - 1
    start = prompt[::-1].index(0)
    limit = body.get("max_tokens") or 16
    ids, undecoded, text, sent = [], [], "", 0
    for count, token in enumerate(ANSWER[start : start + limit], 1):
        ids.append(token)
        undecoded.append(token)
        if not (piece := spell(undecoded)).endswith("\ufffd"):
            text, undecoded = text + piece, []
        found = [(text.find(s) + len(s), s) for s in stops if s in text]
        if found:
            end, stop = min(found, key=lambda match: match[0])
            yield ids, text[sent : end if shown else end - len(stop)], "stop", stop
            return
        if count == limit:
            yield ids, text[sent:], "length", None
        elif count % stride == 0:
            safe = max(sent, len(text) - kept_back)
            yield ids, text[sent:safe], None, None
            ids, sent = [], safe


def sse(value):
    return b"data: %s\n\n" % json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def events(body, name, stride=1, honours_ids=True):
    prompt, is_chat = prompt_of(body, honours_ids), "messages" in body
    head = {"id": name, "object": "chunk", "created": len(name), "model": "fake"}

    def asked(ids):
        return ids if body.get("return_token_ids") else None

    if is_chat:
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield sse(head | {"choices": [choice], "prompt_token_ids": asked(prompt)})
    count = 0
    for ids, text, finish, stop in steps(body, prompt, stride):
        choice = {"delta": {"content": text}} if is_chat else {"text": text}
        if not is_chat:
            choice["prompt_token_ids"] = None if count else asked(prompt)
        choice |= {
            "index": 0,
            "finish_reason": finish,
            "stop_reason": stop,
            "token_ids": asked(ids),
        }
        count += len(ids)
        yield sse(head | {"choices": [choice]})
    if (body.get("stream_options") or {}).get("include_usage"):
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        yield sse(head | {"choices": [], "usage": usage | {"total_tokens": len(prompt) + count}})
    yield b"data: [DONE]\n\n"


def whole_text(body):
    return "".join(text for _, text, _, _ in steps(body, prompt_of(body)))
