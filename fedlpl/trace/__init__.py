"""What the server saw, and the truth, kept apart."""
