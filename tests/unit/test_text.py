import pytest

from vllm_supervisor.text import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{'api_key': ['abc', 'd'], 'token': 'e'}",
            "{'api_key': [redacted], 'token': '[redacted]'}",
        ),
        ("--api-key abc def --port 1", "--api-key [redacted] --port 1"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [redacted]"),
        ("https://me:pw@host/x?token=abc&y=1", "https://[redacted]@host/x?token=[redacted]&y=1"),
        ("token hf_" + "a" * 30, "token [redacted]"),
        ("the known-value here", "the [redacted] here"),
        ("unexpected token: 7, max_tokens=1", "unexpected token: 7, max_tokens=1"),
    ],
)
def test_redaction(text, expected):
    assert redact(text, ["known-value", "e"]) == expected == redact(expected)
