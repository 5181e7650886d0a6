"""Reads from vLLM's flags which other launches take part, and which of the nodes this one is."""

from collections.abc import Collection, Mapping

from vllm_supervisor.engines.vllm import flags, releases
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.target import Address

_DEFAULT_HOST = "127.0.0.1"
_COPY_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_MASTER_PORT, _RPC_PORT = 29501, 29550
# A headless node often lacks the API server's flags, and may have other limits on its memory.
_SHARED_NUMBERS = (
    flags.TENSOR_PARALLEL_SIZE,
    flags.PIPELINE_PARALLEL_SIZE,
    flags.DATA_PARALLEL_SIZE,
)
_SHARED_OBJECTS = (flags.HF_OVERRIDES, flags.SPECULATIVE_CONFIG)
_SHARED_TEXTS = {
    "--dtype": "auto",
    "--kv-cache-dtype": "auto",
    "--quantization": "",
    "--revision": "",
}


def spans_nodes(arguments: Arguments) -> bool:
    """Under Ray, one launch configures every node, so no other launch takes part."""
    replicas = arguments.number(flags.DATA_PARALLEL_SIZE) or 1
    local = arguments.number(flags.DATA_PARALLEL_SIZE_LOCAL)
    shares_replicas = local is not None and local < replicas
    return (
        (arguments.number(flags.NNODES) or 1) > 1
        or bool(arguments.switch(flags.HEADLESS))
        or arguments.text(flags.DATA_PARALLEL_RANK) is not None
        or (shares_replicas and arguments.text(flags.DATA_PARALLEL_BACKEND) != "ray")
    )


def variables_for_ray(
    arguments: Arguments, names: Collection[str], in_force: Mapping[str, str]
) -> dict[str, str]:
    """Have vLLM pass these variables on to Ray's workers. Unasked, it may pass only its own."""
    others = [name for name in names if not name.startswith("VLLM_")]
    backends = map(arguments.text, (flags.EXECUTOR_BACKEND, flags.DATA_PARALLEL_BACKEND))
    if not others or "ray" not in backends or releases.lacks(arguments.version, _COPY_TO_RAY):
        return {}
    listed = filter(None, in_force.get(_COPY_TO_RAY, "").split(","))
    return {_COPY_TO_RAY: ",".join(dict.fromkeys([*listed, *others]))}


def membership(arguments: Arguments) -> Membership:
    """Raise ValueError if the flags do not show the number of nodes, and this node's rank."""
    if (size := arguments.number(flags.NNODES) or 1) > 1:
        rank = arguments.number(flags.NODE_RANK) or 0
        host = arguments.text(flags.MASTER_ADDRESS)
        port = arguments.number(flags.MASTER_PORT) or _MASTER_PORT
    else:
        rank, size = _place_among_replicas(arguments)
        host = arguments.text(flags.DATA_PARALLEL_ADDRESS)
        port = arguments.number(flags.DATA_PARALLEL_RPC_PORT) or _RPC_PORT
    return Membership(rank, size, Address(host or _DEFAULT_HOST, port), _shared(arguments))


def _place_among_replicas(arguments: Arguments) -> tuple[int, int]:
    replicas = arguments.number(flags.DATA_PARALLEL_SIZE) or 1
    if (rank := arguments.number(flags.DATA_PARALLEL_RANK)) is not None:
        return rank, replicas
    local = arguments.number(flags.DATA_PARALLEL_SIZE_LOCAL)
    first = arguments.number(flags.DATA_PARALLEL_START_RANK) or 0
    if not local or local < 0 or replicas % local or first % local:
        raise ValueError(
            "the flags do not show the number of nodes: set --nnodes, or give every node the same "
            f"{flags.DATA_PARALLEL_SIZE_LOCAL.name} of 1 or more"
        )
    return first // local, replicas // local


def _shared(arguments: Arguments) -> dict[str, str]:
    """The model's folder may be mounted anywhere, so only its name counts."""
    shared = {"the model": (arguments.model or "").rstrip("/").rpartition("/")[2]}
    shared |= {flag.name: str(arguments.number(flag) or 1) for flag in _SHARED_NUMBERS}
    shared |= {
        flag.name: repr(sorted((arguments.object(flag) or {}).items())) for flag in _SHARED_OBJECTS
    }
    shared[flags.MAX_MODEL_LEN.name] = str(arguments.number(flags.MAX_MODEL_LEN))
    return shared | {
        name: arguments.text_of(name) or usual for name, usual in _SHARED_TEXTS.items()
    }
