import sys
from dataclasses import dataclass

import pytest

from optim_factory import (
    ConfigError,
    OptimizerConfig,
    load_config,
    register_optimizer,
    register_optimizer_config,
    registered_optimizers,
    registered_schedulers,
)
from optim_factory.registry import OPTIMIZERS, SCHEDULERS, Registry
from tests.config.helpers import isolate, refusal


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    isolate(monkeypatch, SCHEDULERS)


def test_listings_are_sorted_and_hold_the_built_in_types():
    optimizers, schedulers = registered_optimizers(), registered_schedulers()
    assert optimizers == sorted(optimizers)
    assert schedulers == sorted(schedulers)
    assert {"adamw", "fused_adamw", "fused_torch_adamw", "muon", "dmuon"} <= set(optimizers)
    assert {"cosine", "step", "constant", "linear", "reduce_on_plateau"} <= set(schedulers)


@pytest.mark.parametrize("names", [(), ("",), (" ",), ("fine", None), (dict,)])
def test_an_empty_name_is_refused(names):
    with pytest.raises(ValueError, match="non-empty"):
        register_optimizer(*names)


def test_a_taken_name_registers_none_of_its_aliases():
    with pytest.raises(ValueError, match=r"'adamw' is taken.*another name"):
        register_optimizer_config("fresh", "adamw")(OptimizerConfig)
    assert "fresh" not in registered_optimizers()


def test_a_class_that_is_no_config_is_refused_where_it_is_used():
    @register_optimizer_config("careless")
    @dataclass
    class Careless:
        learning_rate: float = 0.9

    assert "from OptimizerConfig" in refusal({"optimizer": {"optimizer_type": "careless"}}).fix
    assert "unknown key" in refusal({"optimizer": {"rho": 1}}).problem


def test_the_decorators_work_in_either_order():
    @dataclass
    @register_optimizer_config("early")
    class Early(OptimizerConfig):
        rho: float = 0.9

    assert load_config({"optimizer": {"optimizer_type": "early"}}).optimizer.rho == 0.9


def test_a_config_without_a_builder_says_what_to_add():
    register_optimizer_config("lonely")(dataclass(type("Lonely", (OptimizerConfig,), {})))
    with pytest.raises(ConfigError, match=r"@register_optimizer\('lonely'\)"):
        OPTIMIZERS.builder("lonely")


def test_a_plain_dataclass_works_from_a_mapping_and_as_an_instance():
    @register_optimizer_config("Tiger", "tiger2")
    @dataclass
    class TigerConfig(OptimizerConfig):
        betas: tuple[float, float] = (0.9, 0.99)
        rho: float = 0.5

    loaded = load_config({"optimizer": {"optimizer_type": "tiger", "rho": "3e-1"}}).optimizer
    assert loaded == TigerConfig(rho=0.3) == load_config(TigerConfig(rho=0.3)).optimizer
    assert loaded.optimizer_type == "Tiger"
    assert load_config(TigerConfig(optimizer_type="tiger2")).optimizer.optimizer_type == "tiger2"
    assert refusal({"optimizer": {"optimizer_type": "tiger", "rho": True}}).key == "optimizer.rho"


def test_a_post_init_that_skips_ours_is_still_checked():
    @register_optimizer_config("hasty")
    @dataclass
    class HastyConfig(OptimizerConfig):
        def __post_init__(self):
            pass

    assert load_config(HastyConfig()).optimizer.optimizer_type == "hasty"
    assert refusal(HastyConfig(learning_rate=-1)).key == "optimizer.learning_rate"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plug-in module that registers one type, with these entry points."""

    def install(module, name, *entry_points):
        (tmp_path / f"{module}.py").write_text(
            "import optim_factory as of\n"
            f"@of.register_optimizer_config({name!r})\n"
            "class Config(of.OptimizerConfig):\n"
            "    rho: float = 0.5\n"
        )
        (info := tmp_path / "plugin-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
        lines = ["[optim_factory.optimizers]", *entry_points]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        fresh = Registry("optimizer")
        for key in ("_plugin_names", "_plugins_loaded", "_failures", "_rivals"):
            monkeypatch.setitem(vars(OPTIMIZERS), key, getattr(fresh, key))

    return install


def test_plugins_load_on_a_miss_and_a_broken_one_spares_the_rest(install):
    install("sound_plugin", "plugged", "broken = absent_plugin", "sound = sound_plugin")
    load_config({"optimizer": {"optimizer_type": "muon"}})
    assert "sound_plugin" not in sys.modules
    with pytest.warns(UserWarning, match="absent_plugin"):
        config = load_config({"optimizer": {"optimizer_type": "plugged", "rho": 0.25}})
    del sys.modules["sound_plugin"]
    assert config.optimizer.rho == 0.25
    with pytest.raises(ConfigError, match=r"no such optimizer.*'absent_plugin' failed to load"):
        load_config({"optimizer": {"optimizer_type": "broken"}})


@pytest.mark.parametrize("entry_point", ["lion", "another_label"])
def test_a_plug_in_that_claims_a_built_in_name_is_an_error(install, entry_point):
    install("rival_plugin", "lion", f"{entry_point} = rival_plugin")
    with pytest.warns(UserWarning, match="rival_plugin"):  # noqa: PT031
        if entry_point != "lion":  # Only loading it shows which names it registers.
            registered_optimizers()
        error = refusal({"optimizer": {"optimizer_type": "lion"}})
    assert "'rival_plugin' claims this name" in error.problem
    assert load_config({"optimizer": {"optimizer_type": "sgd"}})
