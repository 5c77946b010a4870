"""A small file that expands without end is refused."""

import pytest

from detkit.config.compose import Config
from detkit.errors import InputError


def tower(first, repeat, levels=12, section="model.backbone.custom"):
    """Return YAML in which each entry holds the one before it nine times."""
    rows = [f"  k{n + 1}: {repeat(n)}" for n in range(levels)]
    return "\n".join([f"{section}:", "  _target_: a.B", f"  k0: {first}", *rows, ""])


def references(n):
    return f"${{.k{n}}}" * 9


def aliases(n):
    return ",".join([f"*a{n}"] * 9)


BOMBS = {
    "text": tower("lol", references),
    "long text": tower("x" * 200_000, references, levels=2),
    "lists": tower("[1]", lambda n: str([f"${{..k{n}}}"] * 9)),
    "resolver": tower("a", lambda n: f"${{oc.select:model.backbone.custom.k{n},z}}" * 9),
    "group": tower("a", references, section="x") + "backbone: ${x.k12}",
    "nested": "output_dir: '" + "${" * 5000 + "seed" + "}" * 5000 + "'",
    "long expression": "output_dir: ${oc.env:A," + "a," * 20_000 + "a}",
    "aliases": tower("&a0 [x]", lambda n: f"&a{n + 1} [{aliases(n)}]"),
    "merges": tower("&a0 {x: 1}", lambda n: f"&a{n + 1} {{<<: [{aliases(n)}]}}"),
    "aliased text": tower("&a0 " + "x" * 100_000, lambda n: f"&a{n + 1} [{aliases(n)}]", 4),
    "digits": "seed: " + "9" * 10_000,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    (path := tmp_path / "my.yaml").write_text(BOMBS[name])
    with pytest.raises(InputError, match=r"my\.yaml.* limit") as refusal:
        Config(path)
    assert len(str(refusal.value)) < 500


def test_an_override_past_a_limit_is_refused():
    with pytest.raises(InputError, match="output_dir has more than the limit"):
        Config(None, {"output_dir": "${" * 3000 + "seed" + "}" * 3000})


def test_modest_nesting_resolves(tmp_path):
    (path := tmp_path / "my.yaml").write_text(tower("a", references, levels=2))
    assert Config(path).settings().model.backbone.custom["k2"] == "a" * 81
