import pytest

from vllm_supervisor.engines.common.program import Script, as_python
from vllm_supervisor.engines.vllm.command import recognise

PRELUDE = """#!/bin/sh\n'''exec' {} "$0" "$@"\n' '''\n"""


@pytest.mark.parametrize(
    ("command", "head", "parts"),
    [
        ("vllm serve m", "#!/v/python3.12\n", "|/v/python3.12|/v/vllm|serve"),
        ("vllm serve", "#! /usr/bin/env python3\n", "|/usr/bin/env,python3|/v/vllm|serve"),
        ("vllm serve", PRELUDE.format('"/a b/python"'), "|/a b/python|/v/vllm|serve"),
        ("vllm serve", PRELUDE.format("/a/python"), "|/a/python|/v/vllm|serve"),
        ("numactl -N 0 vllm serve", "#!/python -sP", "numactl,-N,0|/python,-sP|/v/vllm|serve"),
        ("python -u bin/vllm serve", "", "|python,-u|bin/vllm|serve"),
        (
            "env A=/b/python python -m vllm.entrypoints.openai.api_server",
            "",
            "env,A=/b/python|python|-m,vllm.entrypoints.openai.api_server|",
        ),
        ("vllm serve", "#!/bin/bash\nexec python", None),
        ("vllm serve", "\x7fELF", None),
        ("uv run vllm serve", "#!/v/python", None),
        ("python -m cProfile /v/vllm serve", "", None),
        ("python other.py", "", None),
    ],
)
def test_the_interpreter_is_found_or_not_guessed(command, head, parts):
    command = recognise(command.split())
    found = command and as_python(command.program, lambda _: Script("/v/vllm", head))
    assert (found and "|".join(map(",".join, found))) == parts
