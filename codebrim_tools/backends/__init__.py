"""The runtimes and devices that execute networks."""
