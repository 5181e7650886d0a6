"""Defines what reading a request and continuing its answer depend on, apart from the request."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from vllm_supervisor.engines.openai.fields import Fields


class Routes(NamedTuple):
    health: Collection[str]
    look_ups: Collection[tuple[str, str]]
    """Each has a method and a path."""
    inference: Collection[str]
    resumed: Collection[str]
    """The streams of the other routes are replayed only until their first event."""
    load_lora: str
    unload_lora: str


class Features(NamedTuple):
    """The fields of a request that bear on a continuation. A key names the feature to a client."""

    structured: tuple[str, ...]
    never_resumed: Mapping[str, tuple[str, ...]]
    approximate: Mapping[str, tuple[str, ...]]
    """A new engine applies these only to the tokens that it generates itself."""

    @property
    def names(self) -> list[str]:
        groups = (self.structured, *self.never_resumed.values(), *self.approximate.values())
        return [name for names in groups for name in names]


@dataclass(frozen=True, kw_only=True)
class Server(ABC):
    routes: ClassVar[Routes]
    features: ClassVar[Features]
    request_id_field: ClassVar[str]
    streams_chat_ids: ClassVar[bool]
    """If False, a chat is continued from its text, which is tokenised again."""
    keeps_back_text: ClassVar[bool]
    """True if a request's stop strings make the text of a stream lag behind its token ids."""
    finishes_choices_together: ClassVar[bool] = False
    """True if a chat's stream does not show that one choice has ended until all have."""
    options_in_text: ClassVar[Fields] = {}
    """A chat needs these fields to go on after its reasoning."""
    detokenize_options: ClassVar[Fields]
    """These fields make /detokenize spell special tokens too."""
    detokenized_field: ClassVar[str]

    is_complete: bool = False
    """True if the `resume` setting is `complete`."""
    has_default_penalty: bool = False
    context: int | None = None
    default_length: int | None = None
    is_length_capped: bool = False
    """True if the default length also limits a request that asks for more."""

    @property
    def why_never_resumed(self) -> str | None:
        return None

    @property
    @abstractmethod
    def why_no_chat_ids(self) -> str | None:
        """Why no chat can be given to the engine as token ids, if none can."""

    @property
    @abstractmethod
    def null_length_is_default(self) -> bool:
        """False if a completion's `"max_tokens": null` means up to the end of the context."""

    @abstractmethod
    def takes_final_message(self, route: str, fields: Fields) -> bool:
        """True if the engine can continue an assistant's message at the end of this request."""

    @abstractmethod
    def chat_from_ids(self, ids: Sequence[int]) -> Fields:
        """Return the fields that give a chat its prompt."""

    def length_limit(self, asked: int | None, prompt_tokens: int) -> int | None:
        """Return how many tokens the whole answer may have, unless only the context limits it."""
        own = self.default_length if asked is None or self.is_length_capped else None
        if own and self.context and prompt_tokens + own >= self.context:
            own = None
        return min(filter(None, (asked, own)), default=None)
