"""The checks and repairs that the labels of every format pass through."""
