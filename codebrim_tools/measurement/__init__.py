"""Sizes of defects, image scales, and the correspondence of findings between images."""
