import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from optim_factory import AdamW, Muon, build_optimizer, explain
from tests.integrations.support import (
    EXAMPLES,
    assert_equals_torch_sgd,
    assert_resumed_exactly,
    cosine,
    example,
    loss_of,
    run_script,
    toy,
    watch,
)


def run(*overrides):
    with initialize_config_dir(str(EXAMPLES / "trainers" / "conf"), version_base=None):
        return watch(example("hydra").train, compose("config", list(overrides)))


def test_it_follows_the_curve_and_clips_once():
    assert_equals_torch_sgd(run("optimizer.optimizer_type=sgd", "+optimizer.momentum=0.5"))


@pytest.mark.parametrize("groups", [[], ["optimizer=adamw", "scheduler=constant", "lr=0.02"]])
def test_config_groups_learn_and_resume_exactly(groups):
    whole = run(*groups, "out=whole")
    assert loss_of(whole.weights) < loss_of(whole.start) / 3
    assert whole.rates[-1] == pytest.approx(0.02 if groups else cosine(31))
    assert ("orthogonalize" in whole.kernels) == (not groups)
    assert_resumed_exactly(run(*groups, "resume=whole/epoch-1.pt"), whole)


def test_the_script_takes_hydras_command_line():
    script = run_script(
        "hydra", "optimizer=adamw", "hydra/job_logging=none", "hydra/hydra_logging=none"
    )
    torch.testing.assert_close(script.weights, run("optimizer=adamw").weights, rtol=0, atol=0)


def node(text):
    return OmegaConf.create("lr: 0.02\n" + text).node


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
def test_instantiate_calls_the_builders(convert):
    optimizer_node = node("""node:
      _target_: optim_factory.build_optimizer
      cfg:
        optimizer_type: muon
        learning_rate: ${lr}
        lr_groups: [{name: a, lr: 1, include: [head]}]
    """)
    scheduler_node = node("""node:
      _target_: optim_factory.build_scheduler
      cfg: {scheduler_type: linear}
    """)
    optimizer = instantiate(optimizer_node, toy.Regressor(), _convert_=convert)
    scheduler = instantiate(scheduler_node, optimizer, num_training_steps=4, _convert_=convert)
    scheduler.step()
    assert isinstance(optimizer, Muon)
    assert scheduler.get_last_lr() == pytest.approx([0.015, 0.015, 0.75])


def test_instantiate_makes_config_classes():
    cfg = instantiate(
        node("""node:
          _target_: optim_factory.MuonConfig
          learning_rate: ${lr}
          betas: [0.8, 0.9]
          lr_groups: [{_target_: optim_factory.LRGroupConfig, name: a, lr: 1, include: [head]}]
        """)
    )
    plan = explain(toy.Regressor(), cfg)
    assert (plan.params["head.bias"].lr, plan.params["hidden.0.weight"].lr) == (1, 0.02)
    assert build_optimizer(toy.Regressor(), cfg).defaults["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    ("cls", "more"), [(AdamW, ""), (Muon, "ns_coefficients: [[3.4, -4.7, 2.0]], ns_steps: 1")]
)
def test_a_partial_optimizer_steps_and_saves_plain_data(cls, more):
    target = f"_target_: optim_factory.{cls.__name__}, _partial_: true"
    model = toy.Regressor()
    make = instantiate(node(f"node: {{{target}, lr: '${{lr}}', betas: [0.8, 0.9], {more}}}"))
    optimizer = make(params=model.parameters())
    model(**toy.samples()[0])["loss"].backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), "state.pt")
    group = torch.load("state.pt", weights_only=True)["param_groups"][0]
    assert (group["lr"], group["betas"]) == (0.02, (0.8, 0.9))


def test_a_typo_is_named_through_instantiate():
    typo = node("node: {_target_: optim_factory.build_optimizer, cfg: {optimizer_type: moun}}")
    with pytest.raises(InstantiationException) as caught:
        instantiate(typo, toy.Regressor())
    assert "Did you mean 'muon'" in str(caught.value.__cause__)
