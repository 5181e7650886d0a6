"""What the adapters share about OpenAI's HTTP API: requests, streams and probes."""
