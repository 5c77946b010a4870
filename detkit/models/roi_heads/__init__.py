"""The second stage: RoI heads, which predict from the features pooled inside each box."""
