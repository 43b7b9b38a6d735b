"""A client's local training, which the attacker can also run, and who observes its result."""
