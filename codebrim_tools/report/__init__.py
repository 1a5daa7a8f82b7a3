"""Offline HTML pages and tables."""
