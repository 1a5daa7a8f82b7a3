"""Training the verifier."""
