"""Target assignment, shared by the RPN and the box head: matching, sampling and box coding."""
