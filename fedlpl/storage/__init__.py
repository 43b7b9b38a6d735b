"""What is kept on disk besides results: traces, checkpoints and the cache."""
