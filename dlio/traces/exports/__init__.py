"""Writes a trace of any kind for other tools."""
