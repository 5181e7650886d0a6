"""Reads from SGLang's flags which of the nodes this one is, and which devices it takes."""

import re

from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.arguments import Arguments
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.target import Address

_ADDRESS = re.compile(r"(?:tcp://)?\[?(?P<host>.+?)\]?:(?P<port>\d{1,5})")
_SHARED_WITH_DEFAULTS = {
    **dict.fromkeys((flags.TP_SIZE, flags.PP_SIZE, flags.DP_SIZE), "1"),
    **dict.fromkeys((flags.DTYPE, flags.KV_CACHE_DTYPE), "auto"),
    **dict.fromkeys((flags.REVISION, flags.QUANTIZATION, flags.CONFIG_OVERRIDES), ""),
    **dict.fromkeys((flags.CONTEXT_LENGTH, flags.SPECULATION), ""),
}


def membership(arguments: Arguments) -> Membership:
    """Raise ValueError if the flags do not show the first node's address."""
    if (found := _ADDRESS.fullmatch(arguments.text(flags.INIT_ADDRESS) or "")) is None:
        raise ValueError(f"{flags.INIT_ADDRESS} does not give the first node as HOST:PORT")
    # The model's folder may be mounted anywhere, so only its name counts.
    shared = {"the model": (arguments.model or "").rstrip("/").rpartition("/")[2]}
    shared |= {flag: arguments.text(flag) or usual for flag, usual in _SHARED_WITH_DEFAULTS.items()}
    rank, size = arguments.number(flags.NODE_RANK) or 0, _size(arguments, flags.NNODES)
    return Membership(rank, size, Address(found["host"], int(found["port"])), shared)


def devices_of(arguments: Arguments, visible: list[str]) -> list[str]:
    """Data-parallel attention divides the tensor-parallel ranks, and adds none."""
    replicas = 1 if arguments.has(flags.DP_ATTENTION) else _size(arguments, flags.DP_SIZE)
    ranks = _size(arguments, flags.TP_SIZE) * _size(arguments, flags.PP_SIZE) * replicas
    first = max(0, arguments.number(flags.FIRST_DEVICE) or 0)
    chosen = visible[first :: _size(arguments, flags.DEVICE_STEP)]
    return chosen[: ranks // _size(arguments, flags.NNODES)]


def _size(arguments: Arguments, flag: str) -> int:
    return max(1, arguments.number(flag) or 1)
