"""Builds the status page: one HTML document that holds its own style and script.

The files are read on import, with the code. So no request waits for a disk, and an upgrade of the
package cannot give a running supervisor a page that does not fit its /status.
"""

import base64
import hashlib
from pathlib import Path


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _source_of(text: str) -> str:
    """Return the source by which a Content-Security-Policy allows exactly this inline text."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = "\n".join(map(_read, ("dom.js", "view.js", "poll.js")))
_POLICY = (
    "default-src 'none'",
    f"style-src {_source_of(_STYLE)}",
    f"script-src {_source_of(_SCRIPT)}",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)

BODY = (
    _read("page.html")
    .replace("<style></style>", f"<style>{_STYLE}</style>")
    .replace('<script type="module"></script>', f'<script type="module">{_SCRIPT}</script>')
    .encode()
)
CONTENT_TYPE = "text/html; charset=utf-8"
HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
