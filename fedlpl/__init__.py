"""Measure what a federated-learning server learns beyond the task label."""
