"""The kinds of work that a run is made of."""
