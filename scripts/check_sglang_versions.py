"""Checks the table of SGLang's releases, and every step, against the packages that it published.

The exit code is 1 if something differs, or if a release is newer than the table.
"""

import re
import sys
from collections.abc import Iterator, Mapping

from published import check_all
from step_output import SAMPLE_VALUES

from vllm_supervisor.core.command import Change
from vllm_supervisor.engines.common.versions import Version, version_text
from vllm_supervisor.engines.sglang import flags, releases
from vllm_supervisor.engines.sglang.arguments import Arguments
from vllm_supervisor.engines.sglang.command import SglangCommand
from vllm_supervisor.engines.sglang.releases import KNOWN
from vllm_supervisor.engines.sglang.steps import STEPS


class Package:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        self._arguments = self.source(r"server_args|arg_groups/(?:fields|choices)|.*graph_config")

    def source(self, path: str) -> str:
        pattern = re.compile(f"sglang/srt/(?:{path})")
        return "\n".join(text for name, text in self._files.items() if pattern.match(name))

    def has(self, name: str) -> bool:
        """A flag is either added by its name, or made from an annotated field."""
        if not name.startswith("--"):
            return f" {name} = Env" in self.source("environ")
        field = f"\n    {name[2:].replace('-', '_')}: A"
        return f'"{name}"' in self._arguments or field in self._arguments

    def has_choice(self, value: str) -> bool:
        return f'"{value}"' in self._arguments


def differences(release: Version, files: Mapping[str, str]) -> Iterator[str]:
    package, known = Package(files), min(release, KNOWN.newest)
    if release > KNOWN.newest:
        yield f"the table ends at {version_text(KNOWN.newest)}; correct it, and raise KNOWN"
    takes_ids = "request.input_ids is not None" in package.source("entrypoints/openai/serving_chat")
    claims = {name: (package.has(name), since) for name, since in releases.ADDED.items()}
    claims["PHASE_FLAGS_SINCE"] = package.has(flags.NO_GRAPHS["decode"]), releases.PHASE_FLAGS_SINCE
    claims["CHAT_FROM_IDS_SINCE"] = takes_ids, releases.CHAT_FROM_IDS_SINCE
    claims["READY_SINCE"] = '"/ready"' in package.source("entrypoints/http"), releases.READY_SINCE
    for name, (is_there, since) in claims.items():
        if is_there != (known >= since):
            yield f"{name} is wrong for this release"

    plain = SglangCommand(("sglang", "serve"), Arguments((), version=known))
    for step, traits in STEPS.items():
        command = plain.with_change(Change(step, SAMPLE_VALUES[traits.value_type]))
        options = command.arguments.options
        names = [o.flag for o in options] + [n for n in command.variables if "SGLANG_" in n]
        lacking = [name for name in names if not package.has(name)]
        choices = (value for option in options for value in option.values if value[0].isalpha())
        for name in [*lacking, *(value for value in choices if not package.has_choice(value))]:
            yield f"the step {step} sets {name}, which the package lacks"


if __name__ == "__main__":
    sys.exit(check_all("sglang", KNOWN, differences, __doc__))
