"""What the adapters share about Python servers: programs, config files, steps and libraries."""
