"""Matching of two lists of detections, for merging tiles and for comparing two runtimes."""

import torch
from torch import Tensor


def mutual_best_matches(affinity: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of `affinity` [N, M] that are each other's best match.

    Only pairs that are `allowed` [N, M] count. Ties go to the first index, so no row or column
    is in two pairs.
    """
    rows = torch.arange(len(affinity), device=affinity.device)
    if affinity.numel() == 0:
        return rows[:0], rows[:0]
    affinity = torch.where(allowed, affinity, -torch.inf)
    columns = affinity.argmax(1)
    is_mutual = allowed[rows, columns] & (affinity.argmax(0)[columns] == rows)
    return rows[is_mutual], columns[is_mutual]
