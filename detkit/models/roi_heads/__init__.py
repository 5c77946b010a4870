"""The second stage: heads that read the features inside each region."""
