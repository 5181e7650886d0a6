"""The user's command line, understood as vLLM understands it. Pure."""
