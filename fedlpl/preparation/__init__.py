"""From a study's settings to a checked scenario, before any long work."""
