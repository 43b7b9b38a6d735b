"""The server's view in, guesses out. Nothing here can reach the truth."""
