"""Pixels: reading, resizing, cropping, drawing and comparing images."""
