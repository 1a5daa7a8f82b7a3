"""Training patch classifiers."""
