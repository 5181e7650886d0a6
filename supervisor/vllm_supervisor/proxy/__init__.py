"""Stands at vLLM's address, and keeps requests alive through a restart. It alone uses aiohttp."""
