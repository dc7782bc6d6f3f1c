"""Managed fabrics: software switches under a fabric manager."""
