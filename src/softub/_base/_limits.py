"""Limits that both a device and a topology file are held to."""

MAX_DEPTH = 32_768
