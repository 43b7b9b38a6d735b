"""The commands. Each is a list of sources and of questions, measured on one runner."""
