"""The result of a run: its typed models, how they follow from what was counted, the verdict and the warnings."""
