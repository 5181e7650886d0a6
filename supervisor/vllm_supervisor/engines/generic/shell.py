"""Recognises a shell that is given a script in which vLLM is started."""

import re
from collections.abc import Sequence
from itertools import dropwhile

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "fish"})
_SCRIPT_FOLLOWS = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_VLLM_SERVE = re.compile(r"""(?<![\w.-])vllm['"]?[\s\\]+serve(?![\w-])""")


def shell_around_vllm(argv: Sequence[str]) -> str | None:
    """Return the shell's name for a command such as `env X=1 bash -lc 'cd /m && vllm serve m'`."""
    words = list(dropwhile(lambda word: _name(word) not in _SHELLS, argv))
    script = dropwhile(lambda word: not _SCRIPT_FOLLOWS.fullmatch(word), words)
    return _name(words[0]) if _VLLM_SERVE.search(" ".join(script)) else None


def _name(program: str) -> str:
    return program.rpartition("/")[2]
