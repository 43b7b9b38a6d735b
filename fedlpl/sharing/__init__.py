"""What clients send, and the views of it that the server gets."""
