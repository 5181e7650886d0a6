"""Has an engine's own parser read the arguments of a reload. This file runs in its interpreter.

It prints a reason only if the parser refuses them. Any other failure proves nothing, since an
engine's modules move between releases.
"""

import argparse
import ctypes
import os
import runpy
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def main(supervisor_pid: int, mark: str, parser_file: str, arguments: list[str]) -> None:
    def refuse(_: object, message: str) -> NoReturn:
        os.write(result, f"{mark}{' '.join(message.split())}\n".encode(errors="replace"))
        os._exit(0)

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor_pid:
        return
    result = os.dup(1)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # An import that initialised a device would take memory from the engine that serves.
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    sys.path[:] = filter(None, sys.path)

    argparse.ArgumentParser.error = refuse  # type: ignore[assignment, method-assign]
    runpy.run_path(parser_file)["parse"](arguments)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
