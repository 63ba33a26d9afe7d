import sys

import pytest

from crosstune import Registry, RegistryError
from tests.plugins.fixtures import own_registry  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_registry")


class Kettle:
    def __init__(self, litres=1, *, name=None):
        self.litres, self.name = litres, name


class Urn(Kettle):
    pass


def test_register_takes_one_name_several_or_none():
    assert Registry.register("pot")(Kettle) is Kettle
    Registry.register_as("pot", "big")(Urn)
    Registry.do_register("pot", Urn, ["a", "b"], {"size": 9})
    assert Registry.list_implementations("pot") == ["a", "b", "big", "kettle"]
    assert [Registry.get("pot", name) for name in ("kettle", "big", "b")] == [Kettle, Urn, Urn]
    assert {"pot", "trainer", "backend"} <= set(Registry.list_categories())
    assert [Registry.get_metadata("pot", name) for name in ("a", "big", "z")] == [{"size": 9}, {}, None]


def test_create_passes_every_argument_on():
    Registry.register("pot")(Kettle)
    made = Registry.create("pot", "kettle", 3, name="mine")
    assert (type(made), made.litres, made.name) == (Kettle, 3, "mine")


def test_an_absent_name():
    Registry.register("pot")(Kettle)
    assert Registry.get("pot", "ketle") is None and Registry.get("pan", "x", default=7) == 7
    assert not Registry.exists("pot", "ketle")
    with pytest.raises(RegistryError, match=r"Unknown pot 'ketle'. Did you mean 'kettle'\? Known: kettle"):
        Registry.get_or_raise("pot", "ketle")


def test_a_name_is_taken_once_unless_overwritten():
    Registry.register("pot", "x")(Kettle)
    Registry.register("pot", "x")(Kettle)
    with pytest.raises(RegistryError, match=r"Kettle and .*Urn"):
        Registry.register("pot", "x")(Urn)
    assert Registry.get("pot", "x") is Kettle
    Registry.register("pot", "x", overwrite=True)(Urn)
    assert Registry.get("pot", "x") is Urn


def test_a_definition_that_is_run_again_replaces_itself():
    """As when a notebook's cell is."""
    for _ in range(2):

        @Registry.register("pot", "x")
        class Pot:
            pass

    assert Registry.get("pot", "x") is Pot


def test_two_lambdas_are_not_one_definition():
    Registry.do_register("pot", lambda: 1, "x")
    with pytest.raises(RegistryError, match="both"):
        Registry.do_register("pot", lambda: 2, "x")


def test_a_backends_entry_wins_there_and_can_be_removed_alone():
    Registry.register("pot", "x")(Kettle)
    Registry.register("pot", ["x", "y"], backend="jax")(Urn)
    assert [Registry.get("pot", "x", backend=b) for b in ("jax", "torch", None)] == [Urn, Kettle, Kettle]
    assert Registry.list_implementations("pot", backend="torch") == ["x"]
    with pytest.raises(RegistryError, match="only for the backend jax"):
        Registry.get_or_raise("pot", "y", backend="torch")
    Registry.unregister("pot", "x", backend="jax")
    assert Registry.get("pot", "x", backend="jax") is Kettle
    Registry.unregister("pot", "x")
    with pytest.raises(RegistryError, match="Unknown pot"):
        Registry.unregister("pot", "x")


def test_a_reference_is_imported_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "lazy_pots.py").write_text("class Pot: pass")
    monkeypatch.syspath_prepend(tmp_path)
    Registry.do_register("pot", "lazy_pots:Pot")
    assert Registry.exists("pot", "pot") and "lazy_pots" not in sys.modules
    assert Registry.get("pot", "pot") is sys.modules["lazy_pots"].Pot


def test_a_broken_entry_is_not_taken_for_an_absent_one():
    Registry.do_register("pot", "no_such_module:Pot")
    with pytest.raises(RegistryError, match="No module named 'no_such_module'"):
        Registry.get("pot", "pot", default=Kettle)
