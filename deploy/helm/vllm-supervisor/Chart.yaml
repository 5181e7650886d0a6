apiVersion: v2
name: vllm-supervisor
description: Runs vLLM under a supervisor that notices when it crashes or hangs, and brings it back.
type: application
version: 0.1.0
