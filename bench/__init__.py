"""The benchmarks. The Makefile runs each, and the docs give their results."""
