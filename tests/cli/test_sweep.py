import csv
import json
import shutil
import signal
from pathlib import Path

import pytest

import detkit
from detkit.cli import main
from detkit.commands import sweep as commands
from tests import runs
from tests.runs import losses, snapshot


class Saboteur(detkit.Hook):
    """Crashes or presses Ctrl-C in the job with `seed=1`, while `when` is set."""

    when = None

    def on_start(self, step, config):
        self.is_target = config["seed"] == 1
        if self.is_target and self.when == "crash":
            raise RuntimeError("broken hook")

    def on_step(self, record):
        if self.is_target and self.when == "step":
            signal.raise_signal(signal.SIGINT)

    def on_validation(self, step, metrics, losses):
        if self.is_target and self.when == "validation":
            signal.raise_signal(signal.SIGINT)


HOOK = f"train.hooks=[{{_target_:{__name__}.Saboteur}}]"


@pytest.fixture
def sweep(shapes, tmp_path):
    def run(*words, folder=tmp_path / "s"):
        return main(["train", *runs.arguments(shapes, folder, train__max_steps=2), *words, "-m"])

    return run


def table(folder, *columns):
    (path,) = Path(folder).glob("sweep*.csv")
    rows = csv.DictReader(path.read_text("utf-8-sig").splitlines(keepends=True))
    return [tuple(row[column] for column in columns) for row in rows]


def test_each_job_equals_the_same_run_alone(sweep, shapes, tmp_path, messages, monkeypatch):
    starts, train = [], commands.train
    monkeypatch.setattr(commands, "train", lambda *a: starts.append(a[2]) or train(*a))
    assert sweep("optim.lr=1e-3,3e-3", "seed=range(0,2)") == 0
    assert table(tmp_path / "s", "folder", "optim.lr", "seed", "status") == [
        ("0", "0.001", "0", "done"),
        ("1", "0.001", "1", "done"),
        ("2", "0.003", "0", "done"),
        ("3", "0.003", "1", "done"),
    ]
    assert starts == sorted(set(starts)) and messages().count("status") == 1
    alone = runs.train(shapes, tmp_path / "alone", seed=1, train__max_steps=2)
    assert losses(tmp_path / "s/3") == losses(alone.output_dir) != losses(tmp_path / "s/1")
    assert table(tmp_path / "s", "mask AP")[3] == (f"{alone.metrics['segm']['AP']:.6f}",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.batch_size=2,0"], "job with train.batch_size=0"),
        (["train.accumulate=1,3"], "multiple of 3"),
        (["model.backbone.name=test_resnet,resnte18"], "resnte18"),
        (["weights=null,absent.pt"], "absent.pt"),
        (["data.root=.,absent"], "absent"),
        (["seed=range(0,5000)"], "limit of 1,000"),
        (["seed=0,1", "resume=true", "overwrite=true"], "contradict"),
    ],
)
def test_no_job_starts_if_one_is_wrong(sweep, tmp_path, messages, words, message):
    assert sweep(*words) == 2
    assert message in messages() and not (tmp_path / "s").exists()


def test_other_commands_and_torchrun_are_refused(sweep, messages, monkeypatch):
    assert main(["predict", "--multirun", "seed=0,1"]) == 2
    assert "works with train and eval" in messages()
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert sweep("seed=0,1") == 2 and "torchrun" in messages()


def test_the_rest_go_on_after_a_failure_and_resume_retries_it(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(Saboteur, "when", "crash")
    assert sweep("seed=1,0", HOOK) == 2
    expected = [("failed", "RuntimeError: broken hook"), ("done", "")]
    assert table(tmp_path / "s", "status", "error") == expected
    monkeypatch.setattr(Saboteur, "when", None)
    assert sweep("seed=1,0", HOOK, "resume=true") == 0
    assert table(tmp_path / "s", "folder", "status") == [("0", "done"), ("1", "done")]


@pytest.mark.parametrize("when", ["step", "validation"])
def test_ctrl_c_gives_the_table_so_far(sweep, tmp_path, messages, monkeypatch, when):
    folder = tmp_path / "s"
    monkeypatch.setattr(Saboteur, "when", when)
    assert sweep("seed=0,1,2", HOOK) == 130
    assert table(folder, "status") == [("done",), ("stopped",), ("not run",)]
    assert "not run" in messages() and f"-m resume=true output_dir={folder}" in messages()
    assert main(["train", "-m", "resume=true", f"output_dir={folder}"]) == 2
    assert "uses code from outside" in messages()
    monkeypatch.setattr(Saboteur, "when", None)
    before = snapshot(folder / "0")
    assert sweep("seed=0,1,2", HOOK, "resume=true") == 0
    assert snapshot(folder / "0") == before and len(losses(folder / "1")) == 2


def test_resume_matches_jobs_by_their_values(sweep, tmp_path, messages):
    folder = tmp_path / "s"
    assert sweep("seed=0,1") == 0
    before = snapshot(folder / "0") | snapshot(folder / "1")
    assert sweep("seed=2,1", "resume=true") == 0
    assert table(folder, "folder", "seed") == [("2", "2"), ("1", "1")]
    assert sweep("seed=0", "optim.lr=1e-4", "resume=true") == 0  # a key that was never swept
    assert table(folder, "folder") == [("3",)]
    shutil.rmtree(folder / "3")
    assert main(["train", "resume=true", f"output_dir={folder}"]) == 2 and "add -m" in messages()
    assert main(["-m", "train", "resume=true", f"output_dir={folder}", "data.workers=0"]) == 0
    assert "lr: 0.0001" in (folder / "3/config.yaml").read_text()
    assert before.items() <= snapshot(folder).items()


def test_a_sweep_is_replaced_only_on_request(sweep, tmp_path, messages):
    folder = tmp_path / "s"
    assert sweep("seed=0,1") == 0
    (folder / "1/notes.txt").write_text("mine")
    before = snapshot(folder)
    assert sweep("seed=5") == 2 and "already holds a sweep" in messages()
    assert sweep("overwrite=true", f"weights={folder / '1'}") == 2
    assert snapshot(folder) == before
    assert sweep("overwrite=true", f"data.root={folder / '1'}") == 2  # it holds no data set
    assert (folder / "0/best.pt").exists() and (folder / "1/best.pt").exists()
    assert sweep("seed=5", "overwrite=true") == 0
    assert [path.name for path in (folder / "1").iterdir()] == ["notes.txt"]
    assert "seed: 5" in (folder / "0/config.yaml").read_text()


def test_an_interpolated_output_dir_names_each_jobs_folder(sweep, tmp_path, messages):
    folder = tmp_path / "s${seed}"
    assert sweep("seed=0,1", folder=folder) == 0
    assert table(tmp_path, "folder") == [("s0",), ("s1",)] and (tmp_path / "s1/best.pt").exists()
    assert sweep("seed=1,2", folder=folder) == 2 and not (tmp_path / "s2").exists()
    assert sweep("seed=0,1", "resume=true", folder=folder) == 0
    assert sweep("seed=0,1", "resume=true", "optim.lr=1", folder=folder) == 2
    assert "values differ" in messages()


def test_eval_sweeps_into_a_new_folder_and_text_stays_text(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = json.loads((shapes / "val.json").read_text())["annotations"]
    keys = ("image_id", "category_id", "bbox")
    results = [{"score": 1, **{key: entry[key] for key in keys}} for entry in found]
    Path("=1+é.json").write_text(json.dumps(results))
    assert main(["eval", "-m", "predictions==1+é.json,[b]absent", f"data.root={shapes}"]) == 2
    (folder,) = Path("runs").iterdir()
    expected = [("'=1+é.json", "1.000000", "done"), ("[b]absent", "", "failed")]
    assert table(folder, "predictions", "box AP", "status") == expected
