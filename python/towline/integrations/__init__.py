"""Connectors for inference frameworks. Each imports its framework only when that loads it."""
