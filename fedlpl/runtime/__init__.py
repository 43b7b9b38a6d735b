"""Where work runs: threads, devices, randomness, and Ray, which only this package imports."""
