import pytest
import torch

from detkit.config.schema import OptimSettings
from detkit.training.muon import Muon, orthogonalize
from detkit.training.optimizer import make_muon, make_optimizer
from detkit.utils.torch_private import step_with_scale
from tests.models.test_cuda_step import make_model


@pytest.mark.parametrize("shape", [(48, 60), (48, 400), (400, 48)])
def test_an_update_keeps_its_directions_and_evens_their_lengths(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    uneven = left * torch.logspace(0, -2, 48) @ right
    inner = left.T @ orthogonalize(1e-6 * uneven[None])[0] @ right.T
    assert inner.diag().min() > 0.65 and inner.diag().max() < 1.25
    assert (inner - inner.diag().diag()).abs().max() < 0.02


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch's Muon")
def test_steps_agree_with_pytorchs_muon():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.full((64, 200), 0.1)) for _ in range(2))
    optimizers = [
        Muon([ours], 0.01, 0.9, 0.5),
        torch.optim.Muon([theirs], 0.01, 0.5, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        ours.grad = torch.randn(64, 200)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 0.1).norm()  # theirs works in bf16


def test_a_skipped_step_leaves_no_trace_and_the_loss_scale_is_undone():
    torch.manual_seed(0)
    gradients, results = torch.randn(2, 48, 16, 3, 3), []
    plain = [(gradients[0], 1.0, 0.0), (gradients[1], 1.0, 0.0)]
    troubled = [
        plain[0],
        (gradients[0] * torch.inf, torch.nan, 1.0),
        (64 * gradients[1], 64.0, 0.0),
    ]
    for steps in (plain, troubled):
        results.append(weight := torch.nn.Parameter(torch.ones(48, 16, 3, 3)))
        optimizer = Muon([weight], 0.1, 0.9, 0.1)
        for gradient, scale, skip in steps:
            weight.grad = gradient.clone()
            step_with_scale(optimizer, torch.tensor(scale), torch.tensor(skip))
    assert results[0].equal(results[1]) and results[0].std() > 0.01


def test_each_parameter_has_one_optimiser():
    model, settings = make_model()[0], OptimSettings(name="muon")
    names = {parameter: name for name, parameter in model.named_parameters()}
    muon, adamw = (
        [names[p] for group in make(model, settings).param_groups for p in group["params"]]
        for make in (make_muon, make_optimizer)
    )
    assert sorted(muon + adamw) == sorted(n for p, n in names.items() if p.requires_grad)
    assert muon and all(name.endswith(".weight") and ".classes." not in name for name in muon)
