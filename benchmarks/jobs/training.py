"""The loop that the jobs share. A step is a sleep, so that they need no accelerator."""

import time


def train_epoch(batches, step_seconds):
    """Take a step for each batch. Print the accelerator utilisation, without the first step, as MLPerf Storage does."""
    ends = []
    computing = []
    for _ in batches:
        began = time.perf_counter()
        time.sleep(step_seconds)
        ends.append(time.perf_counter())
        computing.append(ends[-1] - began)
    print("AU", 100 * sum(computing[1:]) / (ends[-1] - ends[0]), flush=True)
