"""Sets the attacker and the referee to one run, and scores what comes of it."""
