"""The review application: an HTTP server on the loopback address."""
