"""Fabrics in virtual time."""
