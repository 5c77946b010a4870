"""`train -m` and `eval -m`: run the command for each job of a sweep."""

from detkit.commands.evaluate import evaluate
from detkit.commands.train import train
from detkit.config.sweep import Sweep
from detkit.training.sweep import run_sweep


def train_sweep(sweep: Sweep) -> None:
    """Train each job, and print the table of their best APs."""
    run_sweep(sweep, lambda config, hooks, started: train(config, hooks, started).metrics)


def evaluate_sweep(sweep: Sweep) -> None:
    """Evaluate each job, and print the table of their APs."""
    run_sweep(sweep, lambda config, hooks, started: evaluate(config))
