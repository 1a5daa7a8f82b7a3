"""Training the detector with the built-in engine."""
