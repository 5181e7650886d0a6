"""A real CPU worker that raises a CUDA error, unless it is eager. It runs inside vLLM."""

import os
from pathlib import Path

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class FaultyWorker(CPUWorker):
    def execute_model(self, *args, **kwargs):
        is_armed = Path(os.environ["FAULT_SWITCH"]).exists()
        if is_armed and not self.vllm_config.model_config.enforce_eager:
            raise torch.AcceleratorError("CUDA error: an illegal instruction was encountered")
        return super().execute_model(*args, **kwargs)
