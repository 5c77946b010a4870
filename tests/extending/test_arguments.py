"""The arguments beside a `_target_` reach it as they were given."""

import pytest

from detkit.config.user_code import instantiate


@pytest.mark.parametrize("value", [(1, 2), "${x}", "\\${x}", "???", {"a": [(3,)]}, None])
def test_a_plain_argument_is_not_changed(value):
    assert instantiate({"_target_": "builtins:dict", "a": value}, "key") == {"a": value}


def test_nested_targets_are_built_unless_recursion_is_off():
    half = {"_target_": "fractions:Fraction", "_args_": [1, 2]}
    entry = {"_target_": "builtins.dict", "a": [half], "b": half | {"_partial_": True}}
    built = instantiate(entry, "key")
    assert built["a"] == [0.5] and built["b"]() == 0.5
    assert instantiate(entry | {"_recursive_": False}, "key")["a"] == [half]
