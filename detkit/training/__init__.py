"""Training: the loop, the optimiser step, validation, resuming, logs and hooks."""
