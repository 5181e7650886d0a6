"""The imports that `forked.py` does once for all its processes. No test imports this module."""

import gc
import importlib
import pkgutil
import sys
from contextlib import suppress

from vllm_supervisor import cli
from vllm_supervisor.cli.main import _UNWANTED_MODULES

# They are hidden only meanwhile, because a fork may import the script `pytest`, which needs one.
sys.modules.update(dict.fromkeys(_UNWANTED_MODULES))
for module in pkgutil.iter_modules(cli.__path__):
    importlib.import_module(f"{cli.__name__}.{module.name}")
for name in ("httpcore", "anyio._backends._asyncio", "sniffio"):  # The first probe needs these.
    with suppress(ImportError):
        importlib.import_module(name)
for name in _UNWANTED_MODULES:
    del sys.modules[name]
gc.freeze()  # A collection in a fork would copy every page that holds these objects.
