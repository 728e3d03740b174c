"""Questions that take a run or several to answer. These only call the loop and read its results."""
