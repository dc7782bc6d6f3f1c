"""What lenders and borrowers both do: calls, health checks, placement and descriptions."""
