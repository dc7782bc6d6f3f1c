"""A lender: its memory, moves and repairs, and the rebuilding of a lost directory."""
