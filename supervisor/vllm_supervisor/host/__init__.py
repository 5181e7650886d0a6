"""Everything that touches the machine: processes, pipes, files and the engine's routes."""
