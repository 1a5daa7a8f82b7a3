"""File sources, atomic writes, the cache and downloads."""
