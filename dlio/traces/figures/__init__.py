"""The result of a recorded job, in the form that a run has, so that one verdict and one page serve both."""
