"""Checks the table of vLLM's releases, and every step, against the packages that vLLM published.

The exit code is 1 if something differs, or if a release is newer than the table.
"""

import sys
from collections.abc import Iterator, Mapping

from published import check_all
from step_output import names_written
from vllm_package import Package

from vllm_supervisor.engines.common.versions import Version, version_text
from vllm_supervisor.engines.vllm import releases, sleep, version
from vllm_supervisor.engines.vllm.version import KNOWN, NEWEST

# Each of these behaviours shows as a pattern in the files whose path matches.
_BEHAVIOURS = {
    "FALSE_IN_CONFIG_SINCE": ("vllm/utils/", r'no_key := f"--no-'),
    "MORE_GUARDED_ROUTES_SINCE": ("vllm/entrypoints/", r'GUARDED_PREFIX = .*"/v2"'),
    "COHERE_GUARDED_SINCE": ("vllm/entrypoints/", r'GUARDED_PREFIX = .*"/cohere"'),
    "UNFINISHED_RESPONSE_SINCE": ("vllm/entrypoints/", r"def should_continue_final_message"),
    "LENGTH_IS_ONLY_A_DEFAULT_SINCE": ("vllm/entrypoints/", r"override_max_tokens"),
    "CHAT_FROM_IDS_SINCE": ("vllm/renderers/", r'kv\w*\.(?:pop|get)\(\s*"prompt_token_ids"'),
}


def differences(release: Version, files: Mapping[str, str]) -> Iterator[str]:
    package = Package(dict(files))
    if release > NEWEST:
        yield f"the table ends at {version_text(NEWEST)}; correct it, and raise NEWEST"
    known = min(release, NEWEST)
    for name in releases.NAMES:
        if (is_there := package.has(name)) != releases.has(known, name):
            yield f"{name} is {'only in the package' if is_there else 'only in the table'}"
    for name in releases.DEFAULTS:
        if (real := package.default(name)) != (ours := releases.default(known, name)):
            yield f"the default of {name} is {real}, and the table has {ours}"
    for name, sign in _BEHAVIOURS.items():
        if package.contains(*sign) != (known >= getattr(version, name)):
            yield f"{name} is wrong for this release"
    for route in package.dev_routes():
        if not sleep.is_dev_route(route):
            yield f"the proxy does not block {route}, which dev mode adds"
    for step, name in names_written(known):
        if not package.has(name):
            yield f"the step {step} sets {name}, which the package lacks"


if __name__ == "__main__":
    sys.exit(check_all("vllm", KNOWN, differences, __doc__))
