"""The flags and variables that run vLLM as two nodes on one machine."""

from tests.real_vllm.broken_models import MODEL

ENVIRON = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
# The usual model has nine attention heads, which two ranks cannot share.
MODELS = {"tensor": "distilbert/distilgpt2", "pipeline": MODEL, "data": MODEL}


def flags(mode: str, rank: int, port: int) -> list[str]:
    words = [
        f"--{mode}-parallel-size=2",
        "--worker-cls=faulty_worker.NodeWorker",
        "--dtype=float32",
    ]
    if mode == "data":
        words += ["--data-parallel-size-local=1", f"--data-parallel-rpc-port={port}"]
        words += ["--data-parallel-start-rank=1" if rank else "--api-server-count=1"]
        words += ["--data-parallel-address=127.0.0.1"]
    else:
        words += ["--nnodes=2", f"--node-rank={rank}", f"--master-port={port}"]
    return words + ["--headless"] * rank
