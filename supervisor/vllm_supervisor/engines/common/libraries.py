"""Finds the optional libraries that an error points to. Each adapter has its own table of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis

_NOT_A_LIBRARYS_FAULT = {
    FaultKind.NONE,
    FaultKind.GPU_OOM,
    FaultKind.KV_CACHE_TOO_SMALL,
    FaultKind.GPU_MEMORY_BUSY,
    FaultKind.PORT_IN_USE,
    FaultKind.HOST_MEMORY,
    FaultKind.MODEL_UNAVAILABLE,
    FaultKind.HARDWARE_FAULT,
}
_LIST_OF_CHOICES = re.compile(
    r"choose from|(?:valid|available|supported) (?:options|backends|values)|one of:? [\[({]"
    r"|Input should be",
    re.IGNORECASE,
)
# A device reports a fault late, in whichever call waits for it next.
_ONLY_WAITED = re.compile(r":(?:\w*synchronize|build|seq_lens_cpu)$")
_INSTALLATION = re.compile(r".*/(?=(?:vllm|aiter|flashinfer)/)")
_LONGEST_TEXT = 4000
_MOST_FRAMES = 30


@dataclass(frozen=True)
class Library:
    name: str
    """If a step chooses this library as a backend, the step has the same name."""
    title: str
    signs: str
    """A pattern for the error's frames and text. Frames are `path:function`, one on each line."""
    steps: tuple[str, ...]
    """The steps, of which each fault takes the first that is still possible."""
    within: str = ""
    """A second pattern that must match too."""


class Evidence(NamedTuple):
    text: str
    frames: Sequence[str]

    def matching(self, rows: Sequence[Library]) -> list[Library]:
        whole = "\n".join([*self.frames, self.text])
        found = {
            row.name: row
            for row in rows
            if all(re.search(p, whole, re.I | re.M) for p in (row.signs, row.within))
        }
        return list(found.values())


def evidence_of(fault: Diagnosis, text: str, frames: Sequence[str]) -> Evidence | None:
    """Return the parts of an error that can name a library, or None if no library is to blame."""
    if fault.kind in _NOT_A_LIBRARYS_FAULT:
        return None
    if fault.kind is FaultKind.DEVICE_FAULT and frames and _ONLY_WAITED.search(frames[-1]):
        return None
    if isinstance(model := fault.facts.get("model"), str) and len(model) > 3:
        text = text.replace(model, "")
    text = _LIST_OF_CHOICES.split(text[:_LONGEST_TEXT], maxsplit=1)[0]
    return Evidence(text, [_in_package(frame) for frame in frames[-_MOST_FRAMES:]])


def with_libraries(fault: Diagnosis, failed: Sequence[Library]) -> Diagnosis:
    if not failed:
        return fault
    explanation = f"{fault.explanation} The error points to {failed[0].title}."
    return replace(fault, explanation=explanation).with_libraries([each.name for each in failed])


def libraries_in(fault: Diagnosis, by_name: Mapping[str, Library]) -> list[Library]:
    """Return the libraries in a fault's facts. Other evidence may have changed its kind since."""
    if fault.kind in _NOT_A_LIBRARYS_FAULT:
        return []
    return [by_name[name] for name in fault.libraries if name in by_name]


def _in_package(frame: str) -> str:
    """Remove the installation's folder, whose name could be that of a library."""
    if "-packages/" in frame:
        return frame.rpartition("-packages/")[2]
    return _INSTALLATION.sub("", frame, count=1)
