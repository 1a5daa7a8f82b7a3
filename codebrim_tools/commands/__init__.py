"""One module for each command: validate, call, write."""
