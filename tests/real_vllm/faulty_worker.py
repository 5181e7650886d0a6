"""A real CPU worker that raises a CUDA error unless it is eager, or computes NaNs.

It runs inside vLLM.
"""

import os
from pathlib import Path

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class FaultyWorker(CPUWorker):
    sound_weight = None

    def execute_model(self, *args, **kwargs):
        switch = Path(os.environ["FAULT_SWITCH"])
        weight = self.get_model().model.norm.weight.data
        if self.sound_weight is None:
            self.sound_weight = weight.clone()
        weight.copy_(self.sound_weight * (torch.nan if switch.with_name("nan").exists() else 1))

        is_armed = switch.exists()
        if is_armed and not self.vllm_config.model_config.enforce_eager:
            raise torch.AcceleratorError("CUDA error: an illegal instruction was encountered")
        return super().execute_model(*args, **kwargs)
