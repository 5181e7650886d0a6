"""Describes SGLang's routes, and the ways in which each of its releases can continue an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.openai.fields import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Fields
from vllm_supervisor.engines.openai.server import Features, Routes, Server
from vllm_supervisor.engines.sglang.releases import CHAT_FROM_IDS_SINCE, KNOWN

READY = "/ready"
_ROUTES = Routes(
    health={"/health", "/health_generate", READY, "/ping"},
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
    finishes_choices_together = True
    # A reasoning parser starts afresh, and could take the rest of the text for reasoning.
    options_in_text: ClassVar[Fields] = {"separate_reasoning": False}
    detokenize_options: ClassVar[Fields] = {"skip_special_tokens": False}
    detokenized_field = "text"

    version: Version = KNOWN.newest
    has_named_template: bool = False
    """True if the chat template is one of SGLang's own kind, rather than a Jinja file."""

    @property
    def why_never_resumed(self) -> str | None:
        is_old = self.version < CHAT_FROM_IDS_SINCE
        return "SGLang before 0.5.13 does not take an answer's beginning" if is_old else None

    @property
    def why_no_chat_ids(self) -> str | None:
        why = "a chat that is given as token ids would lose the stop strings of its template"
        return why if self.has_named_template else None

    @property
    def null_length_is_default(self) -> bool:
        return False

    def takes_final_message(self, route: str, fields: Fields) -> bool:
        return True

    def chat_from_ids(self, ids: Sequence[int]) -> Fields:
        return {"input_ids": ids}
