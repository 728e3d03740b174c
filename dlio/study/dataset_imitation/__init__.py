"""For `dlio inspect`: the `dataset` keys that generate the like of a dataset. It begins in `search.py`."""
