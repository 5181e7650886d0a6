"""Reads an engine's version, and relates it to the releases that an adapter knows."""

import re
from typing import NamedTuple

Version = tuple[int, int, int]


class KnownReleases(NamedTuple):
    engine: str
    oldest: Version
    newest: Version

    def nearest(self, text: str | None) -> Version:
        """Return the known release that behaves most like this one."""
        version = _numbers(text)
        # A build from a clone without tags calls itself 0.0 or 0.1, and is usually recent.
        if version is None or version < (0, 2, 0):
            return self.newest
        return min(max(version, self.oldest), self.newest)

    def notice_if_newer(self, text: str | None) -> str | None:
        if (version := _numbers(text)) is None or version <= self.newest:
            return None
        return (
            f"{self.engine} {version_text(version)} is newer than this supervisor knows, so steps "
            f"and advice use the flags and variables of {version_text(self.newest)}"
        )


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


def _numbers(text: str | None) -> Version | None:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text or "")
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None
