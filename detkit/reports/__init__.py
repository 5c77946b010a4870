"""Self-contained HTML pages about a data set and about an evaluation."""
