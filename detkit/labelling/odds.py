"""Small linear models, fitted to the set under audit, that turn its evidence into odds."""

import torch
from torch import Tensor
from torch.nn import functional as F

_FOLDS, _RIDGE = 5, 1.0
_PENALTY = 2.0  # on the squared weights, against the sum of the rows' losses
_ROWS_AT_ONCE = 8192


def fit_odds(features: Tensor, labels: Tensor, targets: Tensor, kinds: int, use: Tensor) -> Tensor:
    """Return each row's odds [N, kinds] of each target against target 0, by logistic regression.

    It is fitted to the rows `use` [N] of `features` [N, F], with a bias for each of the `labels`.
    """
    x = features.double().nan_to_num(0, 0, 0)
    x = ((x - x[use].mean(0)) / (x[use].std(0, correction=0) + 1e-6)).clamp(-4, 4)
    rows = (x.shape[1], int(labels.max()) + 1, 1)
    weights, by_label, bias = (x.new_zeros((n, kinds), requires_grad=True) for n in rows)
    given = x[use], labels[use]
    optimizer = torch.optim.LBFGS(
        [weights, by_label, bias], max_iter=150, line_search_fn="strong_wolfe"
    )

    def logits(x: Tensor, labels: Tensor) -> Tensor:
        return x @ weights + by_label[labels] + bias

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = weights.square().sum() + by_label.square().sum() + 0.01 * bias.square().sum()
        total = F.cross_entropy(logits(*given), targets[use], reduction="sum")
        (total := (total + _PENALTY * penalty) / len(given[0])).backward()
        return total

    optimizer.step(loss)
    fitted = logits(x, labels).detach()
    return (fitted - fitted[:, :1]).clamp(max=30).exp().float()


def resemblance(
    embeddings: Tensor, labels: Tensor, targets: Tensor, folds: Tensor, classes: int
) -> Tensor:
    """Return [N, 4]: how much each row looks like its label, any other, and two further targets.

    Those are `classes` and `classes` + 1. It is ridge regression on the rows whose `targets` are
    not -1, cross-validated by `folds` [N], so that no row's own target counts for it.
    """
    use, folds = targets >= 0, folds % _FOLDS
    mean = embeddings[use].float().mean(0)

    def inputs(rows: Tensor) -> Tensor:
        return F.pad(F.normalize(embeddings[rows].float() - mean), (0, 1), value=1)

    result = torch.empty((len(embeddings), 4))
    for fold in range(_FOLDS):
        x = inputs(others := use & (folds != fold))
        gram = (x.T @ x).double() + _RIDGE * torch.eye(x.shape[1])
        sums = x.new_zeros((classes + 2, x.shape[1])).index_add(0, targets[others], x)
        weights = torch.linalg.solve(gram, sums.T.double()).float()
        for rows in (folds == fold).nonzero()[:, 0].split(_ROWS_AT_ONCE):
            scores, own = inputs(rows) @ weights, labels[rows, None]
            rival = scores[:, :classes].scatter(1, own, -1).amax(1, keepdim=True)
            result[rows] = torch.cat([scores.gather(1, own), rival, scores[:, classes:]], 1)
    return result
