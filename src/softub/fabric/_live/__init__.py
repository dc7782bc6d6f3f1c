"""Fabrics in real time: a process for each part, and one beside it for its UBFM."""
