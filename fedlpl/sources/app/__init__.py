"""The recorded rounds of a user's own Flower app."""
