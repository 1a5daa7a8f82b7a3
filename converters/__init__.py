"""Dataset and detection formats, splits and the audit."""
