"""Boxes, annotations, detections and datasets."""
