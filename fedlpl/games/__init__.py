"""What is secret, how it is staged, and how guesses are scored. Games hold the truth."""
