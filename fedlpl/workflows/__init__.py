"""One module or package for each command: a choice of sources, games and attacks."""
