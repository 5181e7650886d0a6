"""Reads some series from an engine's /metrics page."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample as Series


class MetricNames:
    """The page has thousands of histogram lines, and the library is too slow to parse them all."""

    def __init__(self, *names: str) -> None:
        self._line = re.compile(rf"\n((?:{'|'.join(names)})[ {{].*)")

    def series_in(self, page: str) -> Iterator[Series]:
        for line in self._line.findall("\n" + page):
            with suppress(ValueError, IndexError):  # A page that was cut ends in half a line.
                for family in text_string_to_metric_families(line):
                    yield from (each for each in family.samples if math.isfinite(each.value))
