"""vLLM releases, and the ones at which its command line changed."""

from vllm_supervisor.engines.common.versions import KnownReleases, Version

OLDEST: Version = (0, 11, 0)
NEWEST: Version = (0, 36, 0)
KNOWN = KnownReleases("vLLM", OLDEST, NEWEST)

CAPTURE_CAP_SINCE: Version = (0, 11, 1)
"""--max-cudagraph-capture-size exists, and the compilation key `level` is called `mode`."""
OPTIMIZATION_LEVEL_SINCE: Version = (0, 12, 0)
"""-O3 means --optimization-level 3. Before, -O is the short form of --compilation-config."""
ASYNC_BY_DEFAULT_SINCE: Version = (0, 14, 0)
SPECULATION_WIDENS_GRAPHS_SINCE: Version = (0, 17, 0)
"""The default capture cap grows with the number of speculative tokens."""
FALSE_IN_CONFIG_SINCE: Version = (0, 28, 0)
"""A `false` in a --config file means --no-FLAG. Before, the entry is dropped."""
NULL_LENGTH_IS_DEFAULT_SINCE: Version = (0, 24, 0)
"""A completion's `"max_tokens": null` means 16. Before, it means up to the end of the context."""
MORE_GUARDED_ROUTES_SINCE: Version = (0, 22, 0)
"""The API key guards /v2 and /inference as well as /v1."""
COHERE_GUARDED_SINCE: Version = (0, 27, 0)
CHAT_FROM_IDS_SINCE: Version = (0, 27, 0)
"""A chat request can bring its prompt as token ids."""
UNFINISHED_RESPONSE_SINCE: Version = (0, 15, 0)
"""/v1/responses continues a final message whose status is `in_progress`."""
LENGTH_IS_ONLY_A_DEFAULT_SINCE: Version = (0, 17, 0)
"""A request may ask for more tokens than `max_new_tokens` in the model's own generation config."""
