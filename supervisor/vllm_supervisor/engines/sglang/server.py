"""Describes SGLang's routes, and the ways in which each of its releases can continue an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.openai.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Fields
from vllm_supervisor.engines.openai.server import Features, Routes, Server
from vllm_supervisor.engines.sglang.releases import CHAT_FROM_IDS_SINCE, KNOWN

_ROUTES = Routes(
    health={"/health", "/health_generate", "/ready", "/ping"},
    look_ups={
        *(("GET", path) for path in ("/v1/models", "/model_info", "/get_model_info", "/api/tags")),
        *(("POST", f"{v1}/{name}") for v1 in ("", "/v1") for name in ("tokenize", "detokenize")),
        *(("POST", path) for path in ("/parse_function_call", "/separate_reasoning", "/api/show")),
        ("POST", "/v1/messages/count_tokens"),
    },
    inference={
        *(CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/generate", "/encode", "/classify"),
        *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/decisions"),
        *("/v1/audio/transcriptions", "/api/chat", "/api/generate", "/invocations"),
        "/vertex_generate",
    },
    resumed={CHAT, COMPLETIONS},
    load_lora="/load_lora_adapter",
    unload_lora="/unload_lora_adapter",
)
_FEATURES = Features(
    structured=("json_schema", "regex", "ebnf"),
    never_resumed={
        "an echo of the prompt": ("echo", "return_prompt_token_ids", "return_input_ids_in_sglext"),
        "a prompt of its own token ids": ("input_ids",),
        "data about the whole answer": (
            *("return_hidden_states", "return_routed_experts", "return_output_ids_in_sglext"),
        ),
        "a session": ("session_params",),
        "a logits processor": ("custom_logit_processor",),
    },
    approximate={
        "a penalty": ("presence_penalty", "frequency_penalty", "repetition_penalty"),
        "a regular expression as a stop": ("stop_regex",),
    },
)


@dataclass(frozen=True, kw_only=True)
class SglangServer(Server):
    routes = _ROUTES
    features = _FEATURES
    request_id_field = "rid"
    streams_chat_ids = False
    keeps_back_text = False
    detokenize_options: ClassVar[Fields] = {"skip_special_tokens": False}
    detokenized_field = "text"

    version: Version = KNOWN.newest

    @property
    def why_never_resumed(self) -> str | None:
        is_old = self.version < CHAT_FROM_IDS_SINCE
        return "SGLang before 0.5.13 does not take an answer's beginning" if is_old else None

    @property
    def why_no_chat_ids(self) -> str | None:
        return None

    @property
    def null_length_is_default(self) -> bool:
        return False

    def takes_final_message(self, route: str, fields: Fields) -> bool:
        return True

    def chat_from_ids(self, ids: Sequence[int], is_in_text: bool) -> Fields:
        """A reasoning parser starts afresh, and would take the rest of the text for reasoning."""
        return {"input_ids": ids, **({"separate_reasoning": False} if is_in_text else {})}
