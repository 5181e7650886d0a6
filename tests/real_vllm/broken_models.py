"""Copies of the small real model, each broken in one way."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.checkpoints import packed_like_mlx, tensors_of, write_safetensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DOWNLOAD = f"""
from huggingface_hub import snapshot_download
print(snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
"""


def copy_of_model(folder):
    python = Path(shutil.which("vllm")).with_name("python")
    snapshot = subprocess.check_output([python, "-c", _DOWNLOAD], text=True).strip()
    return shutil.copytree(snapshot, folder)


def mlx_style(folder):
    weights = copy_of_model(folder) / "model.safetensors"
    write_safetensors(weights, packed_like_mlx(tensors_of(weights), bits=6))
    return folder


def truncated(folder):
    os.truncate(copy_of_model(folder) / "model.safetensors", 10**8)
    return folder


def unknown_architecture(folder):
    path = copy_of_model(folder) / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"architectures": ["NewForCausalLM"]})
    )
    return folder
