"""Injects faults into a real SGLang's model, on the orders of files in the folder $FAULTS.

raise-once   the next step raises its text, and removes the file
needs-sync   each tenth step raises a CUDA error, unless overlap scheduling is off
slow-start   steps wait while this file exists
"""

import itertools
import os
import sys
import time
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ["FAULTS"])
STEPS = itertools.count(1)


def strike():
    while (FOLDER / "slow-start").exists():
        time.sleep(0.1)
    if (once := FOLDER / "raise-once").exists() and (message := once.read_text()):
        once.unlink()
        raise RuntimeError(message)
    overlaps = any(frame.name == "event_loop_overlap" for frame in traceback.extract_stack())
    if (FOLDER / "needs-sync").exists() and overlaps and next(STEPS) % 10 == 0:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "sglang.srt.managers.scheduler":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_with_faults(module):
            load(module)
            run_batch = module.Scheduler.run_batch

            def faulty(scheduler, *args, **options):
                strike()
                return run_batch(scheduler, *args, **options)

            module.Scheduler.run_batch = faulty

        spec.loader.exec_module = load_with_faults
        return spec


sys.meta_path.insert(0, Finder)
