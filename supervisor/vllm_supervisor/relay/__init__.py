"""What may be held, replayed and resumed, and how a stream is spliced. Pure."""
