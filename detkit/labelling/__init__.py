"""Help with a data set's labels: the audit of wrong ones, its fixes, and masks for boxes."""
