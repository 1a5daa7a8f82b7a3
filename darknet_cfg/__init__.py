"""darknet's .cfg and .weights files, without torch."""
