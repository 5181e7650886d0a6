"""Text on its way to a person: free of secrets and control characters, and easy to read."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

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
    | (?P<flag>--(?:(?:admin.)?api.key|hf.token|ssl.keyfile.password)\ )
      (?!-)\S+ (?:\ (?!-)\S+){{0,20}}
    | (?P<list>{_SECRET_NAME}) \[ [^\]]{{0,1000}} \]
    | (?P<value>{_SECRET_NAME} ['"]?) (?!\[redacted\]) [^\s'"&,}}\]]+
    | \b(?:hf_|sk-)[\w-]{{16,}}
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What stands before a prompt or an answer.
_LABEL = (
    r"\b(?:(?:\w*[Pp]rompts?|\w*token_ids|(?:in|out)put_ids|(?:\w*_)?text|messages|content|input(?:s|_value)?"
    r"""|output|body|query)\\?['"]?(?:=| = |: ?)|[Pp]rompt (?=['"]))"""
)
_STRING = r"""(?<![\w\\])b?(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")(?!\w)"""
_PROMPT = re.compile(rf"""{_LABEL}(?!\[redacted\])(?=b?\\?['"\[{{(]|array)""")
_LAST_LABEL = re.compile(rf"{_LABEL}$")
_UNCLOSED_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*|"[^"\\]*(?:\\.[^"\\]*)*)\\?$"""
_QUOTED_PROMPT = re.compile(rf"({_LABEL})(?:(?P<closed>{_STRING})|{_UNCLOSED_STRING})")
_QUOTATION = re.compile(_STRING)
_LITERAL_START = re.compile(r"""b?['"]|[\[{]+['"]|\[+\d+,""")
_NAME = re.compile(r"""['"][\w./-]{0,80}['"]""", re.ASCII)
CUT_MARK = " ..."
"""Ends a line of which the rest was dropped."""
_LONGEST_ARGUMENT = 2**16
_LONGEST_LABEL = 24
_MOST_QUOTES_READ = 200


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
    """Remove each prompt or answer that has a label, such as `prompt='…'`."""
    return "\n".join(lines_without_prompts(text.split("\n")))


def lines_without_prompts(lines: Iterable[str]) -> Iterator[str]:
    return map(PromptFilter().clean, lines)


class PromptFilter:
    """A prompt that was not printed by `repr` may go on over the lines that follow."""

    def __init__(self) -> None:
        self._open_quotes: set[str] = set()

    def clean(self, line: str) -> str:
        if self._open_quotes:
            self._open_quotes = {quote for quote in self._open_quotes if not _closes(quote, line)}
            return REDACTED
        if not (label := _PROMPT.search(line)):
            return line
        value, is_cut = line[label.end() :], line.endswith(CUT_MARK)
        # In a line of source such as `f"Invalid input: "`, the quote ends a string.
        opens = value[0] == "'" or (value[0] == '"' and not line.count('"', 0, label.end()) % 2)
        if opens and not (is_cut or _closes(value[0], value[1:])):
            self._open_quotes = {value[0]}
        return line[: label.end()] + REDACTED + ("" if is_cut else _words_after(value))

    def skip(self, quotes: Mapping[str, bool]) -> None:
        """Account for text that was left out. `quotes` is what `last_quotes` says of that text."""
        self._open_quotes -= quotes.keys()
        self._open_quotes |= {quote for quote, is_open in quotes.items() if is_open}


def last_quotes(text: str) -> dict[str, bool]:
    """Say for each quote whether the text leaves a prompt open. A quote with no effect is left out.

    This is much faster than `PromptFilter.clean`. The text may be cut anywhere, and in doubt a
    prompt counts as open.
    """
    found = {quote: _leaves_open(quote, text) for quote in "'\"" if quote in text}
    return {quote: is_open for quote, is_open in found.items() if is_open is not None}


def _leaves_open(quote: str, text: str) -> bool | None:
    # The text is searched backwards, for the quotes that do not stand inside a word.
    places = re.finditer(rf"{quote}(?:(?<=\W{quote})|(?![^=: ]))", text[::-1])
    for count, place in enumerate(places):
        at = len(text) - place.end()
        before = text[max(0, at - _LONGEST_LABEL) : at]
        may_follow_label = before[-1:] in "=: " and (
            at < _LONGEST_LABEL or introduces_prompt(before)
        )
        if may_follow_label or count == _MOST_QUOTES_READ:
            return True
        if re.match(r"\W", text[at + 1 : at + 2]):
            return False
    return None


def _closes(quote: str, text: str) -> bool:
    return re.search(rf"{quote}(?!\w)", text) is not None


def _words_after(value: str) -> str:
    """The words behind a prompt often state the cause. Keep them if its end is certain.

    Later strings and lists go with the prompt, since they may be other parts of the request.
    """
    bare = _QUOTATION.sub("[]", value)
    is_closed = all(bare.count(left) == bare.count(right) for left, right in ("[]", "{}"))
    if not (_LITERAL_START.match(value) and is_closed) or "'" in bare or '"' in bare:
        return ""
    words = bare[max(bare.rfind("]"), bare.rfind("}")) + 1 :]
    return "" if holds_prompt(words) else words


def with_empty_prompts(text: str) -> str:
    """Empty each labelled string and touch nothing else, for a text that is yet to be parsed."""
    if "'" not in text and '"' not in text:
        return text
    return _QUOTED_PROMPT.sub(lambda match: match[1] + ("''" if match["closed"] else "'"), text)


def introduces_prompt(line: str) -> bool:
    """True if the line ends in the label of a prompt, so that the next lines may be the prompt."""
    return _LAST_LABEL.search(line) is not None


def holds_prompt(text: str) -> bool:
    return _PROMPT.search(text) is not None


def without_quotations(text: str) -> str:
    """Remove every quoted string but a plain name, for a text that may quote anything."""
    return _QUOTATION.sub(lambda match: match[0] if _NAME.fullmatch(match[0]) else REDACTED, text)


def fits_system_call(text: str) -> bool:
    """Whether the kernel can be given this text as an argument or a variable."""
    # Python encodes only the surrogates that stand for undecodable bytes.
    return len(text) < _LONGEST_ARGUMENT and not re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", text)


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    if text.isprintable():
        return text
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
    names = list(names)
    likely = difflib.get_close_matches(wrong, names) or [name for name in names if name in wrong]
    (nearest,) = difflib.get_close_matches(wrong, likely or names, n=1, cutoff=0)
    return f"; did you mean {nearest}?"


def without_numbers(text: str) -> str:
    """Process ids, ports, addresses and sizes differ between two runs of one failure."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", text)
