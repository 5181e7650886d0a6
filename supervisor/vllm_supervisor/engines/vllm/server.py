"""Describes vLLM's routes, and the ways in which each of its releases can continue an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.openai.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Fields
from vllm_supervisor.engines.openai.server import Features, Routes, Server
from vllm_supervisor.engines.vllm.version import (
    CHAT_FROM_IDS_SINCE,
    NEWEST,
    NULL_LENGTH_IS_DEFAULT_SINCE,
    UNFINISHED_RESPONSE_SINCE,
)

_RESUMED = {CHAT, COMPLETIONS, MESSAGES, RESPONSES}
_ROUTES = Routes(
    health={"/health", "/ping"},
    look_ups={
        ("GET", "/v1/models"),
        *(("POST", path) for path in ("/tokenize", "/detokenize", "/v1/messages/count_tokens")),
    },
    inference={
        *_RESUMED,
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
        *("/rerank", "/v1/rerank", "/v2/rerank", "/invocations", "/inference/v1/generate"),
        *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/chat/completions/batch"),
    },
    resumed=_RESUMED,
    load_lora="/v1/load_lora_adapter",
    unload_lora="/v1/unload_lora_adapter",
)
_FEATURES = Features(
    structured=(
        *("structured_outputs", "structural_tag"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ),
    never_resumed={
        "beam search": ("use_beam_search",),
        "an echo of the prompt": (
            *("echo", "return_prompt_text", "prompt_logprobs", "enable_response_messages"),
        ),
        "prompt embeddings": ("prompt_embeds",),
        "disaggregated serving": ("kv_transfer_params",),
        "a logits processor": ("logits_processors", "vllm_xargs"),
    },
    approximate={
        "a presence or frequency penalty": ("presence_penalty", "frequency_penalty"),
        "bad words or repetition detection": ("bad_words", "repetition_detection"),
    },
)


@dataclass(frozen=True, kw_only=True)
class VllmServer(Server):
    routes = _ROUTES
    features = _FEATURES
    request_id_field = "request_id"
    streams_chat_ids = True
    keeps_back_text = True
    detokenize_options: ClassVar[Fields] = {}
    detokenized_field = "prompt"

    version: Version = NEWEST
    is_gpt_oss: bool = False

    @property
    def why_no_chat_ids(self) -> str | None:
        if self.is_gpt_oss:
            return "this model's parser cannot begin in the middle of a message"
        if self.version < CHAT_FROM_IDS_SINCE:
            return "vLLM before 0.27 does not take a chat as token ids"
        return None

    @property
    def null_length_is_default(self) -> bool:
        return self.version >= NULL_LENGTH_IS_DEFAULT_SINCE

    def takes_final_message(self, route: str, fields: Fields) -> bool:
        # Some older releases stream a response's tool call as text, so a seam could fall inside it.
        since = CHAT_FROM_IDS_SINCE if fields.get("tools") else UNFINISHED_RESPONSE_SINCE
        return not self.is_gpt_oss and (route != RESPONSES or self.version >= since)

    def chat_from_ids(self, ids: Sequence[int]) -> Fields:
        return {"kv_transfer_params": {"prompt_token_ids": ids}}
