"""Gives arguments to SGLang's own parser. This file runs in SGLang's interpreter."""

import argparse
from importlib import import_module


def parse(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser()
    import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--model-path", *arguments]
    if "--config" in arguments:
        merger = import_module("sglang.srt.utils.server_args_config_parser").ConfigArgumentMerger
        arguments = merger(parser).merge_config_with_args(arguments)
    parser.parse_args(arguments)
