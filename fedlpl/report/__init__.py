"""Results as people read them: the terminal, HTML and figures."""
