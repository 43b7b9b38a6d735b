"""`fedlpl bench`: attacks on real clients' messages, scored beside blind guesses."""
