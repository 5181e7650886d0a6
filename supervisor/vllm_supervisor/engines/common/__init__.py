"""What the adapters share about Python servers, such as commands, config files and steps."""
