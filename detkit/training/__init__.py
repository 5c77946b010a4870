"""Training and evaluation: the loops, and what keeps a run alive and on time."""
