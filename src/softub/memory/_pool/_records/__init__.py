"""What every part of the pool speaks of: the directory's records, formats and errors."""
