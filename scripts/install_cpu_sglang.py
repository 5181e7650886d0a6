"""Installs an SGLang that needs no GPU into an environment of its own: about 2.4 GB.

SGLang's own dependencies need CUDA, so this names the ones that a CPU needs. SGLang itself is not
changed. The result is good for tests and try-outs only.
"""

import subprocess
import sys
import venv
from pathlib import Path

from install_cpu_vllm import install_torch

SGLANG = "1.0.1"
DEPENDENCIES = """
    aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 dill distro einops fastapi gguf interegular
    IPython jsonschema llguidance<2 loguru meteorjson<4 msgspec numpy nvidia-ml-py openai==2.8.0
    openai-harmony==0.0.4 orjson partial_json_parser pillow<13 prometheus-client protobuf psutil
    py-spy pybase64 python-dateutil python-multipart pyzmq requests scipy sentencepiece setproctitle
    soundfile tiktoken tokenizers==0.23.2 transformers==5.19.0 uvicorn uvloop watchfiles xxhash
    zstandard
"""
# Each of these would pull in CUDA.
WITHOUT_DEPENDENCIES = f"""
    sglang=={SGLANG} xgrammar==0.2.9 compressed-tensors==0.18.0 triton==3.9.0 torchvision==0.28.0
"""
NO_KERNELS = '''"""Stands in for SGLang's kernels, which the backend torch_native never calls."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
'''


def install(folder: Path) -> None:
    print(f"Installing SGLang {SGLANG} for the CPU into {folder}.", flush=True)
    venv.create(folder, with_pip=True, symlinks=True)
    pip = [str(folder / "bin/python"), "-m", "pip", "--quiet"]
    install_torch(pip)
    subprocess.run([*pip, "install", *DEPENDENCIES.split()], check=True)
    subprocess.run([*pip, "install", "--no-deps", *WITHOUT_DEPENDENCIES.split()], check=True)

    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "sgl_kernel.py").write_text(NO_KERNELS)
    # This build of torchvision registers operators that the CPU build of torch lacks.
    (site_packages / "torchvision/_meta_registrations.py").write_text("")


def main(folder: str) -> str | None:
    try:
        install(Path(folder))
    except subprocess.CalledProcessError:
        return "Could not install SGLang for the CPU; pip's message is above."
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
