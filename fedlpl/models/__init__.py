"""Models with named layers, and their gradients. These need torch alone."""
