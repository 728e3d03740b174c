"""Repeats the calls of a real job, from its trace."""
