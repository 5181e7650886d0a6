"""Gives arguments to vLLM's own parser. This file runs in vLLM's interpreter."""

from importlib import import_module


def parse(arguments: list[str]) -> None:
    serve = import_module("vllm.entrypoints.cli.serve").ServeSubcommand()
    parser = import_module("vllm.engine.arg_utils").FlexibleArgumentParser()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parser.parse_args(["serve", *arguments])
