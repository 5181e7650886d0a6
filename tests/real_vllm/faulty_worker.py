"""Real CPU workers that raise a CUDA error unless they are eager, or compute NaNs.

They run inside vLLM.
"""

import os
from pathlib import Path

import torch
from stand_in.flashinfer import sampling
from vllm import envs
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


class LateFaultyWorker(CPUWorker):
    """Probes pass, and an answer faults once its request has 70 computed tokens."""

    def execute_model(self, scheduled, *args, **kwargs):
        new, cached = scheduled.scheduled_new_reqs, scheduled.scheduled_cached_reqs
        computed = {request.req_id: request.num_computed_tokens for request in new}
        computed |= dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        reached = (n + scheduled.num_scheduled_tokens[name] for name, n in computed.items())
        if max(reached, default=0) >= 70 and not self.vllm_config.model_config.enforce_eager:
            raise torch.AcceleratorError("CUDA error: an illegal instruction was encountered")
        return super().execute_model(scheduled, *args, **kwargs)


class PoisonedWorker(CPUWorker):
    """A request with the seed 666 faults, whatever the flags."""

    def execute_model(self, scheduled, *args, **kwargs):
        if any(request.sampling_params.seed == 666 for request in scheduled.scheduled_new_reqs):
            raise torch.AcceleratorError("CUDA error: an illegal instruction was encountered")
        return super().execute_model(scheduled, *args, **kwargs)


class NodeWorker(CPUWorker):
    """One rank of several. It faults as `FaultyWorker` does, if its node has the switch."""

    def compile_or_warm_up_model(self):
        """In eager mode, a CPU skips the warm-up that makes the buffer for pipeline parallelism."""
        runner = self.model_runner
        if self.parallel_config.pipeline_parallel_size > 1:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.model_config.dtype, runner.device
            )
        return super().compile_or_warm_up_model()

    def execute_model(self, *args, **kwargs):
        switch = os.environ.get("FAULT_SWITCH")
        if switch and Path(switch).exists() and not self.vllm_config.model_config.enforce_eager:
            raise torch.AcceleratorError("CUDA error: an illegal instruction was encountered")
        return super().execute_model(*args, **kwargs)


class LibraryWorker(CPUWorker):
    """Its warm-up calls a stand-in library, unless vLLM's own variable turns that library off."""

    def compile_or_warm_up_model(self):
        if envs.VLLM_USE_FLASHINFER_SAMPLER:
            sampling.top_k_top_p_sampling_from_logits()
        return super().compile_or_warm_up_model()
