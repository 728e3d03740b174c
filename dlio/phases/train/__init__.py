"""Training and evaluation: epochs of steps, fed by a source of batches."""
