"""Different spellings of one optimizer give one description."""

from optim_factory import AdamWConfig, DMuonConfig, LRGroupConfig, MuonConfig, load_config
from optim_factory.config.normalize import Algorithm, normalize


def test_dmuon_is_muon_with_other_keys():
    theirs = normalize(DMuonConfig(muon_lr=0.5, adamw_lr=0.25, adamw_betas=(0.5, 0.75)))
    keys = {"adamw_lr": 0.25, "adamw_weight_decay": 0.01, "betas": (0.5, 0.75)}
    ours = normalize(MuonConfig(learning_rate=0.5, **keys))
    assert theirs.algorithms == ours.algorithms == (("muon", 0.5, 0), ("adamw", 0.25, 0.01))
    assert (theirs.rule, theirs.group_keys) == (ours.rule, ours.group_keys)
    assert theirs.rule_config.betas == (0.5, 0.75)
    assert (theirs.assumes_replicas, ours.assumes_replicas) == (True, False)


def test_the_action_experts_keys_are_a_group():
    config = AdamWConfig(action_expert_learning_rate=0.5, action_lr_keywords=["expert"])
    (group,) = normalize(config).groups.values()
    assert group == LRGroupConfig("action_lr_group", 0.5, ["expert"])


def test_a_class_has_its_own_learning_rate_and_the_weight_decay_among_its_arguments():
    name = "torch.optim.Adadelta"
    config = load_config({"optimizer_type": name, "args": {"weight_decay": 0.5}})
    normalized = normalize(config.optimizer)
    assert (normalized.rule, normalized.algorithms) == (None, (Algorithm(name, 1.0, 0.5),))


def test_a_groups_zeros_are_values_and_its_adamw_lr_is_for_the_fallback_alone():
    group = LRGroupConfig("a", include=["a"], lr_scale=0.5, adamw_lr=0, weight_decay=0)
    config = MuonConfig(learning_rate=0.5, weight_decay=0.1, lr_groups=[group])
    assert normalize(config).algorithms_in(group) == (("muon", 0.25, 0), ("adamw", 0, 0))
