"""Text on its way to a person: free of secrets and control characters, and easy to read."""

import difflib
import re
from collections.abc import Iterable, Mapping

REDACTED = "[redacted]"

# Masking a shorter value would shred ordinary words and hide nothing worth having.
_SHORTEST_SECRET = 4
_SECRET_VARIABLE = re.compile(
    r"(?:^|_)(?:API_?KEY|ACCESS_KEY|TOKEN|SECRET|PASSWORD|PASSWD)(?:_KEY)?$"
)
_SECRET_NAME = r"""
    (?: api[-_]?key | (?:hf|access|auth|security)[-_]token | (?<=[?&'"])token | password
      | secret(?:[-_]access)?(?:[-_]key)? | signature(?==) | credential(?==) )
    ['"]? (?:=|:\ ?)
"""
_SECRET_SHAPE = re.compile(
    rf"""
      (?P<url>://) (?: [^/\s@]{{1,200}} | [^/\s@:]{{1,100}}:(?!\d+/)[^\s@]{{1,200}} ) (?=@)
    | (?P<header>\bBearer\ |Authorization['"]?:\ ['"]?Basic\ ) [\w.~+/=-]+
    | (?P<flag>--(?:api.key|hf.token)\ ) (?!-)\S+ (?:\ (?!-)\S+){{0,20}}
    | (?P<list>{_SECRET_NAME}) \[ [^\]]{{0,1000}} \]
    | (?P<value>{_SECRET_NAME} ['"]?) (?!\[redacted\]) [^\s'"&,}}\]]+
    | \b(?:hf_|sk-)[\w-]{{16,}}
    """,
    re.VERBOSE | re.IGNORECASE,
)
# vLLM logs prompts and answers by repr, so each stays on its line. The rest of that line goes.
_PROMPT = re.compile(
    r"""(\b(?:\w*prompts?|\w*token_ids|messages|content|text|input(?:_value)?|output|body|query)"""
    r"""\\?['"]?(?:=|: ?))(?:b?\\?['"\[{(]|array).*"""
)


def secrets_in(environ: Mapping[str, str]) -> list[str]:
    return [value for name, value in environ.items() if _SECRET_VARIABLE.search(name)]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask the known secrets, and anything shaped like one."""
    text = _SECRET_SHAPE.sub(
        lambda match: (match[match.lastgroup] if match.lastgroup else "") + REDACTED, text
    )
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, REDACTED)
    return text


def without_prompts(text: str) -> str:
    return _PROMPT.sub(rf"\1{REDACTED}", text)


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    if seconds < 120:
        return f"{seconds:.0f}s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f}m"
    return f"{round(seconds / 3600, 1):g}h"


def did_you_mean(wrong: str, names: Iterable[str]) -> str:
    """A suffix for an error message that names the nearest valid choice."""
    (nearest,) = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0)
    return f"; did you mean {nearest}?"
