"""Runs vLLM, notices when it crashes or hangs, and brings it back."""

__version__ = "0.1.0"
