"""From images to findings."""
