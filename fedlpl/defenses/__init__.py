"""What a client does to its gradient and to its message."""
