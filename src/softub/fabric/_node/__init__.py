"""The managed side: a node's agent, registers and Entities, and the part that runs it."""
