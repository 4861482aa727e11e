"""`clip_scope: parameter`, and `step_in_backward`, which has the bits of that scope's step."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optim_factory import AdamW, ConfigError, build_optimizer, build_scheduler, load_config
from optim_factory._compat import local
from optim_factory.cli.bench.probes import peak_bytes
from optim_factory.optimizer.step import backward
from tests.optimizer.support import (
    RULES,
    Oracle,
    assert_same_bits,
    build,
    config,
    gradient,
    kernels_of,
    net,
    set_gradients,
    snapshot,
    through_disk,
    train,
    weights,
    wide_net,
)

EARLY, ORDINARY = {"step_in_backward": True}, {"clip_scope": "parameter"}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 600)


def loss_of(model, step, poisoned=(), without=()):
    """Gives seeded gradients, of which a limit of 10 clips only the large tensors'."""
    return sum(
        (param * gradient(name, param.shape, step) * (math.nan if name in poisoned else 1)).sum()
        for name, param in model.named_parameters()
        if name not in without and param.requires_grad
    )


def learn(model, optimizer, steps, scheduler=None, loss=loss_of, **keys):
    for step in steps:
        loss(model, step, **keys).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def holds_gradient(param):
    """Until `step()`, one parameter has a stand-in that takes no memory."""
    return param.grad is not None and type(local(param.grad)) is torch.Tensor


def real_loss(model, step):
    return model.loss()


@pytest.mark.parametrize("rule", RULES)
def test_each_parameter_is_clipped_and_skipped_by_its_own_norm(rule, kernel):
    model, optimizer = build(rule, max_grad_norm=5, **ORDINARY)
    twin = net()
    oracle = Oracle(twin, config(rule, max_grad_norm=0))
    for step in range(3):
        set_gradients(model, step)
        set_gradients(twin, step, without=["up.weight", "norm.bias"] * (step == 1))
        for param in twin.parameters():
            nn.utils.clip_grad_norm_(param, 5)
        if step == 1:
            model.up.weight.grad[0, 0], model.norm.bias.grad[0] = math.nan, math.inf
        optimizer.step()
        oracle.step(twin)
    oracle.assert_matches(model)
    norm = math.hypot(*(param.grad.double().norm() for param in model.parameters()))
    assert (optimizer.grad_norm, optimizer.skipped_steps) == (pytest.approx(norm), 0)
    assert [int(optimizer.state[p]["step"]) for p in model.up.parameters()] == [2, 3]


def test_the_scope_follows_a_loss_scaler():
    def run(scaler):
        model, optimizer = build("muon", max_grad_norm=5, **ORDINARY)
        for step, poisoned in enumerate([(), ["up.bias"], ()]):
            if scaler.is_enabled() or not poisoned:
                scaler.scale(loss_of(model, step, poisoned)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return weights(model)

    assert_same_bits(*(run(torch.amp.GradScaler("cpu", enabled=on)) for on in (True, False)))


SMALLEST = {"dtype": torch.bfloat16, "state_dtype": "int8"}
EVERYTHING = {
    "dtype": torch.bfloat16,
    "precision": "master",
    "weight_average": {},
    "track_stats": 2,
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("keys", [{}, SMALLEST, EVERYTHING], ids=["plain", "int8", "master"])
def test_it_has_the_bits_of_the_ordinary_step(rule, keys, monkeypatch):
    def run(dtype=torch.float32, **keys):
        optimizer = build_optimizer(
            model := wide_net(dtype), config(rule, max_grad_norm=10, **keys)
        )
        learn(model, optimizer, [0])
        learn(model, optimizer, [1], poisoned=["up.weight", "norm.bias"], without=["down.weight"])
        learn(model, optimizer, [2], poisoned=dict(model.named_parameters()))
        learn(model, optimizer, [3])
        stats = optimizer.stats()["params"] if "track_stats" in keys else {}
        facts = optimizer.skipped_steps, kernels_of(optimizer), list(stats)
        return snapshot(model, optimizer), facts, [optimizer.grad_norm, stats]

    monkeypatch.setattr(backward, "BUCKET_BYTES", 20_000)
    early, ordinary = run(**keys, **EARLY), run(**keys, **ORDINARY)
    assert_same_bits(early[0], ordinary[0])
    assert early[1] == ordinary[1]
    assert early[1][0] == 1
    torch.testing.assert_close(early[2], ordinary[2])


def test_backward_moves_the_weights_and_leaves_no_gradient():
    model, optimizer = build("adamw", **EARLY)
    before = weights(model)
    model.loss().backward()
    assert not any(map(holds_gradient, model.parameters()))
    assert not torch.equal(model.head.weight, before["head.weight"])
    with pytest.raises(RuntimeError, match=r"Call step\(\) to end"):
        optimizer.state_dict()
    optimizer.step()
    assert all(state["step"] == 1 for state in optimizer.state.values())
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("bucket", [1, 1 << 20])
@pytest.mark.parametrize(
    "use",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 1),
        lambda params: nn.utils.clip_grad_norm_(params, 1, foreach=True),
        lambda params: nn.utils.clip_grad_value_(params, 1),
        lambda params: [p.grad.data.norm() for p in params if p.grad is not None],
    ],
)
def test_clipping_or_reading_the_gradients_after_backward_is_an_error(use, bucket, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)
    (model, optimizer), (twin, ordinary) = build("adamw", **EARLY), build("adamw", **ORDINARY)
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"cannot be clipped.* max_grad_norm"):
        use(model.parameters())
    optimizer.step()
    learn(twin, ordinary, [0])
    assert_same_bits(weights(model), weights(twin))


def test_a_gradient_may_have_another_dtype_than_its_parameter():
    param = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    if not hasattr(param, "grad_dtype"):
        pytest.skip("this release of torch has no grad_dtype")
    param.grad_dtype, optimizer = torch.float32, AdamW([param], 0.5, **EARLY)
    param.sum().backward()
    optimizer.step()
    assert param.max() < 0.6


class Reusing(nn.Module):
    """Its embedding is its head too, and its block runs `uses` times."""

    def __init__(self, uses, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.block = nn.Sequential(
            nn.Linear(16, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 16)
        )
        self.head.weight, self.uses, self.reentrant = self.embed.weight, uses, reentrant

    def loss(self):
        return self()

    def forward(self):
        x = self.embed(tokens := torch.arange(11))
        for _ in range(self.uses):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


@pytest.mark.parametrize(("uses", "reentrant"), [(2, None), (1, False), (2, False), (1, True)])
def test_no_weight_moves_while_the_backward_pass_needs_it(uses, reentrant, monkeypatch):
    def run(keys):
        optimizer = build_optimizer(model := Reusing(uses, reentrant), config("muon", **keys))
        learn(model, optimizer, range(3), loss=real_loss)
        return snapshot(model, optimizer)

    monkeypatch.setattr(backward, "BUCKET_BYTES", 1)
    assert_same_bits(run(EARLY), run(ORDINARY))


def test_parameters_on_one_storage_wait_for_step(monkeypatch):
    def run(keys):
        model = Reusing(1, None)
        model.head.weight = nn.Parameter(model.embed.weight.data)
        learn(model, build_optimizer(model, config("adamw", **keys)), range(2), loss=real_loss)
        return weights(model)

    monkeypatch.setattr(backward, "BUCKET_BYTES", 1)
    assert_same_bits(run(EARLY), run(ORDINARY))


def test_a_layer_in_two_reentrant_checkpoints_is_an_error():
    _optimizer = build_optimizer(model := Reusing(2, True), config("adamw", **EARLY))
    with pytest.raises(RuntimeError, match=r"'block\..* second gradient .* use_reentrant=False"):
        model.loss().backward()


@pytest.mark.parametrize("loss", [lambda model: model.loss(), lambda model: model.up.bias.sum()])
def test_a_second_backward_pass_is_an_error_and_a_load_abandons_the_first(loss):
    model, optimizer = build("adamw", **EARLY)
    saved = through_disk(optimizer.state_dict())
    model.loss().backward()
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        loss(model).backward()
    optimizer.load_state_dict(saved)
    assert model.head.weight.grad is None
    optimizer.zero_grad()
    learn(model, optimizer, [0])
    assert all(state["step"] == 1 for state in optimizer.state.values())


@pytest.mark.parametrize("limit", [0, 1])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_loss_scaler_is_an_error(limit, unscales):
    model, optimizer = build("adamw", max_grad_norm=limit, **EARLY)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model.loss()).backward()
    with pytest.raises(RuntimeError, match="step_in_backward cannot work with a GradScaler"):
        (scaler.unscale_ if unscales else scaler.step)(optimizer)


@pytest.mark.parametrize("keys", [EARLY, ORDINARY])
def test_consecutive_skips_count_for_each_tensor_and_through_a_resume(keys, caplog):
    model, optimizer = build("adamw", max_consecutive_skips=3, **keys)
    for name in ["up.bias", "up.weight"] * 3 + ["up.weight"]:
        learn(model, optimizer, [0], poisoned=[name])
    assert "Skipped the update of up.bias" in caplog.text
    saved = through_disk(optimizer.state_dict())
    model, optimizer = build("adamw", max_consecutive_skips=3, **keys)
    optimizer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"last 3 steps .* for up\.weight, so"):
        learn(model, optimizer, [0], poisoned=["up.weight", "up.bias"])


@pytest.mark.parametrize("in_closure", [False, True])
def test_it_follows_the_schedule_with_its_edits_stages_and_holds(in_closure):
    def run(keys):
        late = {"name": "late", "include": ["head"], "start_step": 2}
        schedule = {"num_warmup_steps": 3, "num_training_steps": 9, "hold_on_skip": True}
        cfg = {"optimizer": config("adamw", lr_groups=[late], **keys), "scheduler": schedule}
        scheduler = build_scheduler(optimizer := build_optimizer(model := net(), cfg), cfg)
        for step in range(6):
            optimizer.param_groups[0]["lr"] *= 3 if step == 2 else 1
            loss = loss_of(model, step, dict(model.named_parameters()) if step == 1 else ())
            optimizer.step(loss.backward if in_closure else loss.backward())
            optimizer.zero_grad()
            scheduler.step()
        return snapshot(model, optimizer), scheduler.last_epoch

    assert_same_bits(run(EARLY), run(ORDINARY))


@pytest.mark.parametrize("key", ["lr", "weight_decay", "eps"])
def test_a_setting_that_comes_after_backward_is_an_error(key):
    model, optimizer = build("adamw", **EARLY)
    model.loss().backward()
    optimizer.param_groups[0][key] = 0.5
    with pytest.raises(RuntimeError, match=rf"{key} changed from \S+ to 0\.5 between backward"):
        optimizer.step()


def test_zero_grad_cannot_discard_a_backward_pass():
    model, optimizer = build("adamw", **EARLY)
    model.loss().backward()
    with pytest.raises(RuntimeError, match=r"zero_grad\(\) came between .*backward\(inputs="):
        optimizer.zero_grad()
    optimizer.step()
    learn(model, optimizer, [1])


@pytest.mark.parametrize("freezes", [False, True])
def test_a_generators_pass_is_kept_off_the_discriminator_as_the_error_says(freezes):
    def run(keys):
        torch.manual_seed(0)
        generator, critic = pair = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        optimizers = [AdamW(each.parameters(), **keys) for each in pair]
        for batch in torch.randn(3, 4, 16):
            critic.requires_grad_()(generator(batch).detach()).sum().backward()
            optimizers[1].step()
            inputs = None if freezes else list(generator.parameters())
            critic.requires_grad_(not freezes)(generator(batch)).sum().backward(inputs=inputs)
            optimizers[0].step()
            for optimizer in optimizers:
                optimizer.zero_grad()
        return weights(pair)

    assert_same_bits(run(EARLY), run(ORDINARY))


def test_two_optimizers_share_parameters_only_if_zero_grad_says_whose_turn_it_is():
    def run(keys, announces):
        model = net()
        optimizers = [AdamW(model.parameters(), lr, **keys) for lr in (0.1, 0.001)]
        for step, optimizer in enumerate(optimizers * 2):
            if announces:
                optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        return weights(model)

    assert_same_bits(run(EARLY, announces=True), run(ORDINARY, announces=True))
    with pytest.raises(RuntimeError, match="Another optimizer with step_in_backward also holds"):
        run(EARLY, announces=False)


def test_a_hook_that_is_registered_after_the_build_sees_the_gradient_first():
    def halve(param):
        param.grad.mul_(0.5)

    def run(keys):
        model, optimizer = build("sgd", **keys)
        model.up.bias.register_post_accumulate_grad_hook(halve)
        optimizer.zero_grad()
        learn(model, optimizer, range(2))
        return weights(model)

    assert_same_bits(run(EARLY), run(ORDINARY))


def test_gradients_that_are_set_by_hand_are_stepped():
    (model, optimizer), (twin, ordinary) = build("muon", **EARLY), build("muon", **ORDINARY)
    train(model, optimizer, range(2))
    train(twin, ordinary, range(2))
    assert_same_bits(weights(model), weights(twin))


def test_it_hooks_what_is_unfrozen_added_swapped_or_copied():
    model = net()
    model.up.requires_grad_(False)
    optimizer = AdamW([*model.up.parameters(), model.down.weight], **EARLY)
    assert not model.up.weight.requires_grad
    model.up.requires_grad_()
    optimizer.add_param_group({"params": model.norm.parameters()})
    optimizer.param_groups[0]["params"][2] = model.down.weight = copy.deepcopy(model.down.weight)
    optimizer.zero_grad()
    for each, _optimizer in (copy.deepcopy((model, optimizer)), (model, optimizer)):
        each.loss().backward()
        left = [name for name, param in each.named_parameters() if holds_gradient(param)]
        assert left == ["embed.weight", "head.weight"]


@pytest.mark.parametrize("keys", [EARLY, {}])
def test_a_newer_optimizer_takes_the_parameters_over(keys):
    model, old = build("adamw", **EARLY)
    learn(model, new := build_optimizer(model, config("adamw", **keys)), range(2))
    assert [int(each.state[model.head.weight]["step"]) for each in (old, new)] == [0, 2]


@pytest.mark.parametrize("keeps_old", [False, True])
def test_an_update_that_never_ended_is_no_obstacle_to_the_next_optimizer(keeps_old):
    model, old = build("adamw", **EARLY)
    model.loss().backward()
    if not keeps_old:
        del old
    learn(model, new := build_optimizer(model, config("adamw")), [0])
    assert all(state["step"] == 1 for state in new.state.values())


def test_del_frees_the_state_and_ends_the_updates():
    model, optimizer = build("muon", **EARLY)
    gc.collect()
    gc.disable()
    try:
        learn(model, optimizer, range(2))
        held = list(map(weakref.ref, optimizer.state[model.up.weight].values()))
        del optimizer
        assert not any(alive() is not None for alive in held)
    finally:
        gc.enable()
    model.loss().backward()
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.parametrize(
    ("before", "after"), [(EARLY, EARLY), (EARLY, {}), (ORDINARY, EARLY)], ids=str
)
def test_a_resumed_run_goes_on_as_it_began(before, after):
    model, optimizer = build("muon", **before)
    learn(model, optimizer, [0])
    resumed = build_optimizer(twin := copy.deepcopy(model), config("muon", **after))
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    learn(model, optimizer, [1])
    learn(twin, resumed, [1])
    assert_same_bits(weights(twin), weights(model))


def test_it_takes_effect_on_a_checkpoint_that_clipped_globally(caplog):
    model, optimizer = build("adamw", skip_spikes={})
    learn(model, optimizer, [0])
    resumed = build_optimizer(model, config("adamw", **EARLY))
    resumed.load_state_dict(optimizer.state_dict())
    assert "clip_scope" in caplog.text
    learn(model, resumed, [1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({**EARLY, "clip_scope": "global"}, "clip_scope.*step_in_backward"),
        ({**EARLY, "clip_scope": "algorithm"}, "clip_scope.*step_in_backward"),
        ({**EARLY, "skip_spikes": {}}, "skip_spikes.*step_in_backward"),
        ({**ORDINARY, "skip_spikes": {}}, "skip_spikes.*clip_scope: parameter"),
        ({**EARLY, "optimizer_type": "torch.optim.SGD"}, "step_in_backward"),
        ({**ORDINARY, "optimizer_type": "torch.optim.SGD"}, "clip_scope"),
        ({"offload_state": True, "optimizer_type": "torch.optim.SGD"}, "offload_state"),
    ],
)
def test_what_cannot_work_is_refused_at_the_build(keys, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(net(), load_config({"optimizer": keys}))


@pytest.mark.parametrize(("rule", "most"), [("adamw", 4.3), ("muon", 3.3)])
def test_the_peak_is_a_few_bytes_a_parameter_and_a_fixed_rest(rule, most, monkeypatch):
    """On one row of inputs, so that the activations count for nothing."""
    width, bucket = 256, 1 << 18
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)

    def run(depth, keys):
        layers = (nn.Linear(width, width, False, dtype=torch.bfloat16) for _ in range(depth))
        model, inputs = nn.Sequential(*layers), torch.ones(1, width, dtype=torch.bfloat16)
        optimizer = build_optimizer(model, config(rule, state_dtype="int8", **keys))
        learn(model, optimizer, range(2), loss=lambda model, _: model(inputs).sum())

    def peak(depth, keys=EARLY):
        return peak_bytes(lambda: run(depth, keys), torch.device("cpu"))[1]

    run(1, EARLY)
    shallow, deep, gradient_bytes = peak(16), peak(32), 2 * width**2
    assert most - 0.3 < (deep - shallow) / (16 * width**2) <= most
    assert deep - most * 32 * width**2 <= gradient_bytes + bucket + 16 * bucket * (rule == "muon")
    assert peak(32, {}) - deep > 20 * gradient_bytes
