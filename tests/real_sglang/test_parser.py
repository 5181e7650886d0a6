"""SGLang's own parser reads what the steps write, and no flag of it is taken for another."""

import json
import subprocess

from vllm_supervisor.core.command import Change
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.steps import STEPS

VALUES = {None: None, int: 64, float: 0.5, str: "/fresh"}
ASK = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
parsed = vars(parser.parse_args(sys.argv[1:]))
print(json.dumps([[a.option_strings for a in parser._actions], parsed], default=str))
"""


def test_the_real_parser_takes_every_step_and_agrees_on_every_spelling(sglang_python):
    words = "sglang serve --model m --tp 2 --mem-fraction 0.9 --speculative-algorithm EAGLE"
    changes = [Change(name, VALUES[step.value_type]) for name, step in STEPS.items()]
    command = recognise(words.split(), {})[1].with_changes(changes)
    output = subprocess.check_output([sglang_python, "-c", ASK, *command.arguments.words])
    spellings, parsed = json.loads(output.splitlines()[-1])
    expected = {"tp_size": 2, "mem_fraction_static": 0.5, "speculative_algorithm": None}
    expected |= {"disable_decode_cuda_graph": True, "cuda_graph_backend_decode": None}
    assert expected.items() <= parsed.items()
    assert [names for names in spellings if not set(map(flags.name_of, names)) <= set(names)] == []
