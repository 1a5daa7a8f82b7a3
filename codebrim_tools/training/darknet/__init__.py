"""The driver of the darknet binary."""
