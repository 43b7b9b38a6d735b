"""Reads the user's own tables and images."""
