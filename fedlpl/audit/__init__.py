"""Canary games against a defense's real output, which bound its epsilon from below."""
