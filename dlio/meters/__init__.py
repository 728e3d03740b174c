"""What a run counts as it goes: counters, histograms, the monitor and traces."""
