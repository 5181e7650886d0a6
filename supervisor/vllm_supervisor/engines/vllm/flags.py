"""The vLLM flags that the supervisor reads or rewrites. All others pass through unread."""

from dataclasses import dataclass
from enum import Enum, auto


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    MANY = auto()


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes = Takes.ONE


_SPELLINGS: dict[str, Flag] = {}


def _flag(name: str, takes: Takes = Takes.ONE, synonym: str | None = None) -> Flag:
    flag = _SPELLINGS[name] = Flag(name, takes)
    if takes is Takes.NOTHING:
        _SPELLINGS[f"--no-{name[2:]}"] = flag
    if synonym:
        _SPELLINGS[synonym] = flag
    return flag


# Where and how it serves.
HOST = _flag("--host")
PORT = _flag("--port")
UDS = _flag("--uds")
API_KEY = _flag("--api-key", Takes.MANY)
HF_TOKEN = _flag("--hf-token")
SERVED_MODEL_NAME = _flag("--served-model-name", Takes.MANY)
SSL_KEYFILE = _flag("--ssl-keyfile")
SSL_CERTFILE = _flag("--ssl-certfile")
SSL_CERT_REQS = _flag("--ssl-cert-reqs")
SSL_CA_CERTS = _flag("--ssl-ca-certs")
SSL_CIPHERS = _flag("--ssl-ciphers")
SSL_REFRESH = _flag("--enable-ssl-refresh", Takes.NOTHING)
ROOT_PATH = _flag("--root-path")
HEADLESS = _flag("--headless", Takes.NOTHING)
GRPC = _flag("--grpc", Takes.NOTHING)
SHUTDOWN_TIMEOUT = _flag("--shutdown-timeout")
PORT_PER_RANK = _flag("--data-parallel-multi-port-external-lb", Takes.NOTHING, synonym="-dpm")
SLEEP_MODE = _flag("--enable-sleep-mode", Takes.NOTHING)
KV_TRANSFER_CONFIG = _flag("--kv-transfer-config")

# How long an answer may be.
GENERATION_CONFIG = _flag("--generation-config")
GENERATION_OVERRIDES = _flag("--override-generation-config")

# Which checkpoint it loads, and whether as config.json says.
MODEL = _flag("--model")
REVISION = _flag("--revision")
DOWNLOAD_DIR = _flag("--download-dir")
LOAD_FORMAT = _flag("--load-format")
QUANTIZATION = _flag("--quantization", synonym="-q")
HF_OVERRIDES = _flag("--hf-overrides")
HF_CONFIG_PATH = _flag("--hf-config-path")

# Whether other launches depend on its settings.
NNODES = _flag("--nnodes", synonym="-n")
NODE_RANK = _flag("--node-rank", synonym="-r")
MASTER_ADDRESS = _flag("--master-addr")
MASTER_PORT = _flag("--master-port")
DATA_PARALLEL_SIZE = _flag("--data-parallel-size", synonym="-dp")
DATA_PARALLEL_SIZE_LOCAL = _flag("--data-parallel-size-local", synonym="-dpl")
DATA_PARALLEL_RANK = _flag("--data-parallel-rank", synonym="-dpn")
DATA_PARALLEL_START_RANK = _flag("--data-parallel-start-rank", synonym="-dpr")
DATA_PARALLEL_ADDRESS = _flag("--data-parallel-address", synonym="-dpa")
DATA_PARALLEL_RPC_PORT = _flag("--data-parallel-rpc-port", synonym="-dpp")
DATA_PARALLEL_BACKEND = _flag("--data-parallel-backend", synonym="-dpb")

# Which devices it takes.
DEVICE_IDS = _flag("--device-ids")
EXECUTOR_BACKEND = _flag("--distributed-executor-backend")
TENSOR_PARALLEL_SIZE = _flag("--tensor-parallel-size", synonym="-tp")
PIPELINE_PARALLEL_SIZE = _flag("--pipeline-parallel-size", synonym="-pp")
PREFILL_CONTEXT_PARALLEL_SIZE = _flag("--prefill-context-parallel-size", synonym="-pcp")

# What the steps read and change.
MAX_MODEL_LEN = _flag("--max-model-len")
GPU_MEMORY_UTILIZATION = _flag("--gpu-memory-utilization", synonym="--device-memory-utilization")
KV_CACHE_MEMORY_BYTES = _flag("--kv-cache-memory-bytes")
CHUNKED_PREFILL = _flag("--enable-chunked-prefill", Takes.NOTHING)
DISABLE_CUSTOM_ALL_REDUCE = _flag("--disable-custom-all-reduce", Takes.NOTHING)
COMPILATION_CONFIG = _flag("--compilation-config", synonym="-cc")
OPTIMIZATION_LEVEL = _flag("--optimization-level")
ENFORCE_EAGER = _flag("--enforce-eager", Takes.NOTHING)
ASYNC_SCHEDULING = _flag("--async-scheduling", Takes.NOTHING)
CAPTURE_CAP = _flag("--max-cudagraph-capture-size")
CAPTURE_SIZES = _flag("--cudagraph-capture-sizes", Takes.MANY)
CUDA_GRAPH_SIZES = _flag("--cuda-graph-sizes", Takes.MANY)
MAX_NUM_SEQS = _flag("--max-num-seqs")
MAX_NUM_BATCHED_TOKENS = _flag("--max-num-batched-tokens")
SPECULATIVE_CONFIG = _flag("--speculative-config", synonym="-sc")
SPEC_METHOD = _flag("--spec-method")
SPEC_MODEL = _flag("--spec-model")
SPEC_TOKENS = _flag("--spec-tokens")
SPEC_METRICS = _flag("--per-request-spec-decode-metrics")
MAX_NUM_ACTIVE_SEQS = _flag("--max-num-active-seqs")
MAX_LORA_RANK = _flag("--max-lora-rank")
WHOLE_MEDIA_ITEMS = _flag("--disable-chunked-mm-input", Takes.NOTHING)
GPU_BLOCKS = _flag("--num-gpu-blocks-override")
ELASTIC_EP = _flag("--enable-elastic-ep", Takes.NOTHING)
EXTENSIBLE_KV_CACHE = _flag("--enable-extensible-kv-cache", Takes.NOTHING)

# Which optional libraries it uses.
ATTENTION_BACKEND = _flag("--attention-backend")
ATTENTION_CONFIG = _flag("--attention-config", synonym="-ac")
ENCODER_ATTENTION_BACKEND = _flag("--mm-encoder-attn-backend")
GDN_PREFILL_BACKEND = _flag("--gdn-prefill-backend")
LINEAR_BACKEND = _flag("--linear-backend")
MOE_BACKEND = _flag("--moe-backend")
ALL2ALL_BACKEND = _flag("--all2all-backend")
FLASHINFER_AUTOTUNE = _flag("--enable-flashinfer-autotune", Takes.NOTHING)


def find(spelling: str) -> Flag | None:
    """The flag that a spelling names, in full or by a unique prefix.

    A prefix that also fits a flag unknown here makes vLLM refuse the command, so it cannot
    mislead us. A real flag that is a prefix of one above could; `make test-real` looks for those.
    """
    if spelling in _SPELLINGS:
        return _SPELLINGS[spelling]
    if not spelling.startswith("--"):
        return None
    fitting = {flag for name, flag in _SPELLINGS.items() if name.startswith(spelling)}
    return fitting.pop() if len(fitting) == 1 else None
