"""The schema of every command's `result.json`, and their one loader."""
