"""Engines move byte ranges between files and buffers, and meter every request. They know no format."""
