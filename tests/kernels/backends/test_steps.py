"""Whole steps of the optimizers that `build_optimizer` makes."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from optim_factory import build_optimizer, build_scheduler
from tests.kernels.devices import ascend
from tests.kernels.devices.checks import backend_name, bits, no_host_sync
from tests.kernels.devices.targets import everywhere, on
from tests.optimizer import support
from tests.optimizer.test_own_rules import assert_halving_runs

RULES = [rule for rule in support.RULES if rule not in ("dmuon", "jitlamb")]
# Moves that 16 bits can show, and a clip that halves these gradients.
KEYS = {"learning_rate": 0.2, "max_grad_norm": 10.0}
accelerators = on("stand_in", "hardware")


class Run:
    """An optimizer on the device, and the same formulas in float64."""

    def __init__(self, device, rule, dtype=torch.float32, **keys):
        self.device, config = device, support.config(rule, **{**KEYS, **keys})
        self.twin, self.model = support.net(dtype), support.net(dtype).to(device)
        self.optimizer = build_optimizer(self.model, config)
        self.oracle, self.start = support.Oracle(self.twin, config), support.weights(self.twin)
        self.steps = 0

    def place(self, grad):
        return grad.to(self.device)

    def set_gradients(self, factor=1.0, loss_scale=1.0):
        support.set_gradients(self.twin, self.steps, factor)
        for param, twin in zip(self.model.parameters(), self.twin.parameters(), strict=True):
            param.grad = self.place(twin.grad * loss_scale)
        self.oracle.step(self.twin)
        self.steps += 1

    def step(self, factor=1.0):
        self.set_gradients(factor)
        if self.steps == 1:  # The first step waits for the self-check.
            return self.optimizer.step()
        with no_host_sync(self.device):
            return self.optimizer.step()

    def assert_follows_the_oracle(self, weights=None):
        for name, param in (weights or dict(self.model.named_parameters())).items():
            exact, narrow = self.oracle.weights[name], param.itemsize == 2
            share = 2e-2 if narrow or self.oracle.plan.params[name].matrix else 1e-5
            allowed = share * (exact - self.start[name]).norm()
            allowed += torch.finfo(param.dtype).eps * exact.norm()
            error = (param.detach().cpu() - exact).norm()
            assert error <= allowed, (name, error, allowed)

    def bits(self):
        state = tree_leaves(self.optimizer.state_dict()["state"])
        return bits([*self.model.parameters(), *filter(torch.is_tensor, state)])


def assert_trains(run, rule):
    run.step()
    before = run.bits()
    run.step(math.inf)
    assert run.bits() == before
    run.step()
    run.assert_follows_the_oracle()
    norm = math.hypot(*(param.grad.double().norm() for param in run.twin.parameters()))
    assert math.isclose(run.optimizer.grad_norm, norm, rel_tol=1e-5)
    assert run.optimizer.skipped_steps == 1
    ran, name = run.optimizer.kernels, backend_name(run.device)
    fused = {"adamw": ["adam"], "muon": ["adam", "orthogonalize"]}.get(rule, [])
    if name == "triton":
        unfused = set() if rule in support.FUSED else {rule, "muon_direction"}
        fused = ran.keys() - {"symmetric", "product"} - unfused
    assert all(ran[operation].keys() == {name} for operation in ("norm", *fused)), ran


@everywhere
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_trains_clips_and_skips_without_a_host_sync(device, rule):
    assert_trains(Run(device, rule), rule)


@accelerators
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_in_each_precision(device, rule):
    for dtype, precision in [
        (torch.float16, "native"),
        (torch.float16, "master"),
        (torch.bfloat16, "native"),
        (torch.bfloat16, "master"),
        (torch.bfloat16, "stochastic"),
    ]:
        # LAMB divides by the stored second moment, which underflows in float16.
        if (rule, dtype, precision) != ("lamb", torch.float16, "native"):
            assert_trains(Run(device, rule, dtype, precision=precision), rule)


@accelerators
@pytest.mark.parametrize("rule", RULES)
def test_a_bad_first_step_is_as_if_it_never_came(device, rule):
    run = Run(device, rule)
    for factor in (math.nan, 1.0, 1.0):
        run.step(factor)
    run.assert_follows_the_oracle()


@accelerators
@pytest.mark.parametrize(
    "keys",
    [
        {"skip_nonfinite": False},
        {"skip_nonfinite": False, "max_grad_norm": 0},
        {"fused": False},
        {"fused": False, "foreach": False},
    ],
    ids=str,
)
def test_the_other_ways_to_run_adamw(device, keys):
    run = Run(device, "adamw", **keys)
    for _ in range(3):
        run.step()
    run.assert_follows_the_oracle()


@accelerators
@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb"])
def test_the_portable_kernels_and_a_rate_on_the_device_wait_for_nothing(device, rule):
    run = Run(device, rule, **({"ns_kernel": "portable"} if rule == "muon" else {}))
    run.step()
    for group in run.optimizer.param_groups:
        group["lr"] = torch.tensor(group["lr"]).to(device)
    run.step()
    run.assert_follows_the_oracle()


@accelerators
def test_a_scheduler_waits_for_nothing(device):
    run = Run(device, "muon")
    scheduler = build_scheduler(run.optimizer, {"scheduler_type": "step", "step_size": 1})
    for step in range(3):
        run.oracle.lr_factor = 0.1**step
        run.step()
        with no_host_sync(device):
            scheduler.step()
    run.assert_follows_the_oracle()


@accelerators
@pytest.mark.parametrize("precision", ["master", "stochastic"])
@pytest.mark.parametrize("rule", ["ema_adamw", "muon"])
def test_a_checkpoint_resumes_exactly_and_loads_on_the_cpu(device, rule, precision):
    first, second = (Run(device, rule, torch.bfloat16, precision=precision) for _ in range(2))
    for factor in (1.0, math.inf, 1.0):
        first.step(factor)
    saved = first.model.state_dict(), first.optimizer.state_dict()
    weights, state = support.through_disk(tree_map_only(torch.Tensor, torch.Tensor.cpu, saved))
    second.model.load_state_dict({name: weight.to(device) for name, weight in weights.items()})
    second.optimizer.load_state_dict(state)
    second.steps = first.steps
    for run in (first, second):
        run.set_gradients()
        run.optimizer.step()
    assert second.bits() == first.bits()
    assert second.optimizer.skipped_steps == 1
    _, on_cpu = support.build(rule, torch.bfloat16, precision=precision, **KEYS)
    on_cpu.load_state_dict(state)
    support.assert_same_bits(on_cpu.state_dict()["state"], state["state"])


def assert_trains_under(scaler, run, unscale, waits):
    scaler.scale(torch.ones((), device=run.device))  # This creates the scale.
    run.step()
    for factor, scale in [(1.0, 1024.0), (math.inf, 1024.0), (1.0, 512.0)]:
        assert scaler.get_scale() == scale
        run.set_gradients(factor, scale)
        if unscale:
            scaler.unscale_(run.optimizer)
        with no_host_sync(torch.device("cpu") if waits else run.device):
            scaler.step(run.optimizer)
        scaler.update()
    run.assert_follows_the_oracle()
    assert run.optimizer.skipped_steps == 1


@accelerators
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_torchs_grad_scaler(device, rule, unscale):
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    assert_trains_under(scaler, Run(device, rule, skip_nonfinite=False), unscale, waits=False)


@accelerators
@pytest.mark.parametrize("unscale", [False, True])
def test_torch_npus_grad_scaler(device, unscale):
    """Its own `unscale_` reads the overflow flag on the host."""
    real = device.type == "npu" and hasattr(torch.npu, "amp")
    scaler = torch.npu.amp.GradScaler(1024.0) if real else ascend.GradScaler(device.type, 1024.0)
    assert_trains_under(scaler, Run(device, "muon"), unscale, waits=not unscale)


@accelerators
def test_parameters_on_the_cpu_and_on_the_device_share_one_norm(device):
    run = Run(device, "adamw")
    run.model.embed.weight = torch.nn.Parameter(run.twin.embed.weight.detach().clone())
    optimizer = build_optimizer(run.model, support.config("adamw", **KEYS))
    for step, factor in enumerate((1.0, math.inf, 1.0)):
        support.set_gradients(run.twin, step, factor)
        for param, twin in zip(run.model.parameters(), run.twin.parameters(), strict=True):
            param.grad = twin.grad.to(param.device)
        run.oracle.step(run.twin)
        optimizer.step()
    run.assert_follows_the_oracle()


@everywhere
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_cautious_decay(device, rule):
    run = Run(device, rule, cautious_weight_decay=True)
    for _ in range(2):
        run.step()
    run.assert_follows_the_oracle()
    if backend_name(device) == "triton":
        assert all(run.optimizer.kernels[name].keys() == {"triton"} for name in ("norm", "adam"))


@everywhere
def test_a_subclass_of_a_fused_rule_runs_its_own_formula(device):
    assert_halving_runs(device)


@accelerators
def test_a_run_of_overflows_raises_at_the_limit_and_waits_only_near_it(device):
    run = Run(device, "adamw", max_consecutive_skips=6)
    for factor in (1.0, math.inf, math.inf):
        run.step(factor)
    for _ in range(3):
        run.optimizer.step()
    with pytest.raises(RuntimeError, match="last 6 steps"):
        run.optimizer.step()


def trained_in_int8(device, rule, **keys):
    model = support.wide_net().to(device)
    optimizer = build_optimizer(model, support.config(rule, state_dtype="int8", **keys))
    for step, scale in enumerate([1, torch.inf, 1]):
        for name, param in model.named_parameters():
            param.grad = (support.gradient(name, param.shape, step) * scale).to(device)
        optimizer.step()
    return torch.cat([w.cpu().flatten() for w in support.weights(model).values()]), optimizer


@everywhere
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_8bit_state_follows_the_portable_kernels_across_a_skip(device, rule):
    own, portable = {"ns_dtype": "float32"}, {"ns_dtype": "float32", "ns_kernel": "portable"}
    if rule == "adamw":
        own, portable = {}, {"fused": False}
    actual, optimizer = trained_in_int8(device, rule, **own)
    expected, _ = trained_in_int8("cpu", rule, **portable)
    start = torch.cat([w.flatten() for w in support.weights(support.wide_net()).values()])
    assert (actual - expected).norm() < 1e-3 * (expected - start).norm()
    assert optimizer.skipped_steps == 1
    if device.type != "npu":
        operation = "adam" if rule == "adamw" else "muon_direction"
        assert optimizer.kernels[operation].keys() == {"triton"}
