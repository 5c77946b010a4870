"""Self-contained HTML reports on a data set and on an evaluation."""
