"""The SGLang flags that the supervisor reads or rewrites. All others pass through unread."""

_SPELLINGS: dict[str, str] = {}


def _flag(name: str, synonym: str | None = None) -> str:
    _SPELLINGS.update({name: name, synonym or name: name})
    return name


# Where and how it serves.
HOST = _flag("--host")
PORT = _flag("--port")
API_KEY = _flag("--api-key")
ADMIN_API_KEY = _flag("--admin-api-key")
SERVED_MODEL_NAME = _flag("--served-model-name")
SSL_KEYFILE = _flag("--ssl-keyfile")
SSL_KEY_PASSWORD = _flag("--ssl-keyfile-password")
SSL_CERTFILE = _flag("--ssl-certfile")
SSL_CA_CERTS = _flag("--ssl-ca-certs")
SSL_REFRESH = _flag("--enable-ssl-refresh")
ROOT_PATH = _flag("--fastapi-root-path")
HTTP2 = _flag("--enable-http2")
GRPC_MODE = _flag("--grpc-mode")
GRPC_PORT = _flag("--grpc-port")
DISAGGREGATION_MODE = _flag("--disaggregation-mode")
CHAT_TEMPLATE = _flag("--chat-template")
MODEL_TYPE = _flag("--model-type")

# Which checkpoint it loads, and whether as config.json says.
MODEL = _flag("--model-path", "--model")
REVISION = _flag("--revision")
DOWNLOAD_DIR = _flag("--download-dir")
LOAD_FORMAT = _flag("--load-format")
QUANTIZATION = _flag("--quantization")
CONFIG_OVERRIDES = _flag("--json-model-override-args")
CONTEXT_LENGTH = _flag("--context-length")
DTYPE = _flag("--dtype")
KV_CACHE_DTYPE = _flag("--kv-cache-dtype")

# Which nodes and devices it takes.
NNODES = _flag("--nnodes")
NODE_RANK = _flag("--node-rank")
INIT_ADDRESS = _flag("--dist-init-addr", "--nccl-init-addr")
NCCL_PORT = _flag("--nccl-port")
USE_RAY = _flag("--use-ray")
TP_SIZE = _flag("--tp-size", "--tensor-parallel-size")
PP_SIZE = _flag("--pp-size", "--pipeline-parallel-size")
DP_SIZE = _flag("--dp-size", "--data-parallel-size")
DP_ATTENTION = _flag("--enable-dp-attention")
ATTENTION_DP_SIZE = _flag("--attn-dp-size", "--attention-data-parallel-size")
FIRST_DEVICE = _flag("--base-gpu-id")
DEVICE_STEP = _flag("--gpu-id-step")

# What the steps read and change.
MEMORY_FRACTION = _flag("--mem-fraction-static")
RUNNING_REQUESTS = _flag("--max-running-requests")
CHUNK_SIZE = _flag("--chunked-prefill-size")
PAGE_SIZE = _flag("--page-size")
NO_OVERLAP = _flag("--disable-overlap-schedule")
NO_CUSTOM_ALL_REDUCE = _flag("--disable-custom-all-reduce")
SPECULATION = _flag("--speculative-algorithm")

# Graphs. From 0.5.14, each phase has flags of its own.
PHASES = ("decode", "prefill")
GRAPH_CONFIG = _flag("--cuda-graph-config")
GRAPH_BACKEND = {phase: _flag(f"--cuda-graph-backend-{phase}") for phase in PHASES}
GRAPH_CAP = {phase: _flag(f"--cuda-graph-max-bs-{phase}") for phase in PHASES}
GRAPH_SIZES = {phase: _flag(f"--cuda-graph-bs-{phase}") for phase in PHASES}
NO_GRAPHS = {phase: _flag(f"--disable-{phase}-cuda-graph") for phase in PHASES}
OLD_GRAPH_CAP = _flag("--cuda-graph-max-bs")
OLD_GRAPH_SIZES = _flag("--cuda-graph-bs")
OLD_NO_GRAPHS = _flag("--disable-cuda-graph")

# Which optional libraries it uses.
ATTENTION_BACKEND = _flag("--attention-backend")
PHASE_ATTENTION_BACKENDS = tuple(_flag(f"--{phase}-attention-backend") for phase in PHASES)
ENCODER_ATTENTION_BACKEND = _flag("--mm-attention-backend")
SAMPLING_BACKEND = _flag("--sampling-backend")
MOE_BACKEND = _flag("--moe-runner-backend")
FP8_GEMM_BACKEND = _flag("--fp8-gemm-backend")
NO_AUTOTUNE = _flag("--disable-flashinfer-autotune")
NO_FUSED_ALL_REDUCE = _flag("--enforce-disable-flashinfer-allreduce-fusion")
SYMMETRIC_MEMORY = (_flag("--enable-symm-mem"), _flag("--enable-torch-symm-mem"))

SECRETS = (API_KEY, ADMIN_API_KEY, SSL_KEY_PASSWORD)
# These hold a key among other settings. Other flags begin alike, so only the full name counts.
MAY_HOLD_SECRETS = (
    "--watermark-config",
    "--hicache-storage-backend-extra-config",
    "--unified-cache-external-linker-config",
)
TLS = (SSL_CERTFILE, SSL_KEYFILE, SSL_CA_CERTS, SSL_REFRESH)


def name_of(spelling: str) -> str:
    """Return the flag that a spelling names, in full or by a unique prefix, or else the spelling.

    A prefix that also fits a flag unknown here makes SGLang refuse the command, so it cannot
    mislead us. A real flag that is a prefix of one above could; `make test-sglang` looks for those.
    """
    if spelling in _SPELLINGS:
        return _SPELLINGS[spelling]
    fitting = {name for known, name in _SPELLINGS.items() if known.startswith(spelling)}
    return fitting.pop() if len(fitting) == 1 else spelling
