"""Computing route tables, and checking them for deadlock."""
