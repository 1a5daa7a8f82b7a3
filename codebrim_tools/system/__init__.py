"""Errors, logging, parallelism and hardware."""
