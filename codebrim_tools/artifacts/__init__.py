"""The stored formats of runs and models."""
