"""The fabric manager: what it discovers, decides and remembers."""
