"""What bound a run, in plain words. `judge.py` decides, from the `Evidence` in `evidence.py`."""
