"""The directory: its keys, transactions on them, and the notes that show what it has lost."""
