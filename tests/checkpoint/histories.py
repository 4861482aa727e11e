"""Random histories of torch's optimizers by name, each with a save and a resume.

A run that is saved, and the run that resumes from it, should both end as one left alone does.
Where they do not, the bare class is given the same gradients and settings, and is saved and resumed
in the same way. The difference is torch's only if that ends in the same bits or the same error.

`python -m tests.checkpoint.histories 1000` runs that many, and lists those that do not agree.
"""

import collections
import contextlib
import copy
import inspect
import logging
import math
import pickle
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import build_optimizer, build_scheduler
from tests.optimizer.support import gradient, through_disk, weights

STEPS, DECAY = 7, 0.75
CLASSES = sorted(
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
)
ARGS = {
    "amsgrad": True,
    "centered": True,
    "foreach": True,
    "initial_accumulator_value": 0.1,
    "lr_decay": 0.1,
    "maximize": True,
    "momentum": 0.9,
    "t0": 2.0,
}
RAMPS = {
    "alpha": [[0, 0.7], [5, 0.9]],
    "betas.0": [[0, 0.7], [5, 0.9]],
    "etas.0": [[1, 0.3], [5, 0.6]],
    "momentum": [[1, 0.0], [5, 0.9]],
    "rho": [[0, 0.7], ["100%", 0.9]],
    "weight_decay": [[0, 0.2], ["100%", 0.0]],
}


@dataclass
class History:
    """The model's layers are `a` to `d`. The last is frozen until `added_at`, if that is set."""

    name: str
    optimizer: dict = field(default_factory=dict)
    scheduler: dict | None = None
    dtype: torch.dtype = torch.float32
    scales: dict = field(default_factory=dict)
    """By step, a factor on the gradients."""
    idle: range = range(0)
    """The steps in which layer `c` has no gradient."""
    added_at: int | None = None
    saved_at: int = 3
    medium: str = "torch.save"
    order: tuple = ("model", "optimizer", "scheduler")
    builds_scheduler_late: bool = False
    keeps_gradients: bool = False


def random_history(seed):
    rng = random.Random(seed)
    name = CLASSES[seed % len(CLASSES)]
    takes = inspect.signature(getattr(torch.optim, name)).parameters

    def maybe(chance=0.4):
        return rng.random() < chance

    args = {key: value for key, value in ARGS.items() if key in takes and maybe()}
    dtype = rng.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])
    if dtype == torch.float16 and "eps" in takes:
        args["eps"] = (1e-2, 1e-2) if name == "Adafactor" else 1e-2
    if "fused" in takes and "foreach" not in args and maybe(0.2):
        args["fused"] = True
    section = {"args": args, "max_grad_norm": rng.choice([0, 1.0])}
    if "weight_decay" in takes and maybe():
        section |= {"weight_decay": 0.1, "no_decay_1d": maybe()}
    if maybe():
        section["weight_average"] = {"decay": DECAY, "warmup": False}
    if maybe(0.2):
        section["skip_spikes"] = {"window": 4, "sigma": 3}
    group = {"name": "b", "include": ["b."], "lr_scale": 0.5}
    if maybe():
        group["start_step"] = rng.randint(1, 4)
    if maybe(0.25):
        group["stop_step"] = group.get("start_step", 0) + rng.randint(1, 3)
    if has_groups := name != "LBFGS":  # It takes one group.
        section |= {"lr_groups": [group]} if maybe(0.7) else {}
    else:
        args["max_iter"] = 1

    schedule = None
    if maybe(0.75):
        kind = rng.choice(["constant", "cosine", "linear", "polynomial"])
        schedule = {"scheduler_type": kind, "num_training_steps": STEPS, "hold_on_skip": maybe(0.3)}
        if maybe():
            schedule |= {"num_warmup_steps": 2} | ({"lr_start": 0.0} if maybe() else {})
        schedule["ramps"] = {k: v for k, v in RAMPS.items() if k.split(".")[0] in takes and maybe()}
        if name == "RMSprop" and "momentum" in schedule["ramps"]:  # It cannot start from 0.
            schedule["ramps"]["momentum"] = [[1, 0.1], [5, 0.9]]
        if maybe(0.2):
            group["scheduler"] = {"scheduler_type": "linear", "num_warmup_steps": 1}

    medium = rng.choice(["torch.save", "dcp", "dcp", "flat dcp", "flat dcp", "pickle"])
    saved_at = rng.randrange(STEPS)
    # An unpickled optimizer has no model by which to plan an added group, and warns of that.
    last_add = saved_at if medium == "pickle" else STEPS - 1
    return History(
        name,
        section,
        schedule,
        dtype,
        {t: rng.choice([math.inf, math.nan, 50.0]) for t in range(STEPS) if maybe(0.15)},
        range(rng.choice([0, 0, 2]), rng.randint(1, STEPS)) if maybe(0.3) else range(0),
        rng.randint(0, last_add) if has_groups and maybe(0.25) else None,
        saved_at,
        medium,
        tuple(rng.sample(History.order, 3)),
        maybe(0.3),
        maybe(0.2),
    )


class Ours:
    def __init__(self, history, seed=0):
        self.history, self.scheduler, self.trace, self.added = history, None, [], []
        torch.manual_seed(seed)
        layers = {key: nn.Linear(3, 4, bias=history.name != "Muon") for key in "abcd"}
        self.model = nn.ModuleDict(layers).to(history.dtype)
        self.model.d.requires_grad_(history.added_at is None)
        section = {"optimizer_type": f"torch.optim.{history.name}", "learning_rate": 0.05}
        self.config = {"optimizer": {**section, "precision": "native", **history.optimizer}}
        self.config |= {"scheduler": history.scheduler} if history.scheduler else {}
        self.optimizer = build_optimizer(self.model, self.config)

    def add_scheduler(self):
        if self.history.scheduler and not self.scheduler:
            self.scheduler = build_scheduler(self.optimizer, self.config)

    def add_group(self):
        self.model.d.requires_grad_(True)
        for param in self.model.d.parameters():
            self.optimizer.add_param_group({"params": [param], **self.settings_to_add()})
            self.added.append(settings(self.optimizer)[-1])

    def settings_to_add(self):
        return {}

    def train(self, steps):
        """A group is added after a step, so that a save may come before the group's first step."""
        for t in steps:
            self.step(t)
            if self.scheduler:
                self.scheduler.step()
            if not self.history.keeps_gradients:
                self.optimizer.zero_grad()
            if self.history.added_at == t + 1:
                self.add_group()

    def step(self, t):
        """Notes the settings and the gradients that the class itself was given."""
        history, optimizer, run = self.history, self.optimizer, self.optimizer.optim_factory_run
        grads = {
            name: (gradient(name, p.shape, t) * history.scales.get(t, 1.0)).to(p.dtype)
            for name, p in self.model.named_parameters()
            if p.requires_grad and not (name[0] == "c" and t in history.idle)
        }
        skipped = optimizer.skipped_steps
        self.call_step(grads)
        stages = run.progress.stages.get("b", (0, None))
        waits = not stages[0] < run.progress.update <= (stages[1] or math.inf)
        given = {
            name: p.grad.to_dense().clone()
            for name, p in self.model.named_parameters()
            if p.grad is not None and not (name[0] == "b" and waits)
        }
        self.trace.append((settings(optimizer), {} if optimizer.skipped_steps > skipped else given))

    def call_step(self, grads):
        def closure():
            for name, param in self.model.named_parameters():
                param.grad = grads[name].clone() if name in grads else None
                if name in grads and self.history.name == "SparseAdam":
                    param.grad = param.grad.to_sparse(1)
            return 0.0

        if self.history.name == "LBFGS":
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()

    def result(self):
        with getattr(self.optimizer, "ema_weights", contextlib.nullcontext)():
            average = weights(self.model)
        return weights(self.model), average, self.optimizer.skipped_steps

    def parts(self):
        return self.model, self.optimizer, self.scheduler

    def inherit(self, saver):
        """Takes over what no checkpoint holds."""


class Replay:
    """The bare class's scheduler: it writes the settings that ours had."""

    def __init__(self, optimizer, trace):
        self.optimizer, self.trace = optimizer, trace
        self.load_state_dict({"t": 0})

    def step(self):
        self.load_state_dict({"t": min(self.t + 1, STEPS - 1)})

    def state_dict(self):
        self.load_state_dict({"t": self.t})  # Ours too takes on an added group here.
        return {"t": self.t}

    def load_state_dict(self, state):
        self.t = state["t"]
        for group, values in zip(self.optimizer.param_groups, self.trace[self.t][0], strict=False):
            group.update(values)


class Bare(Ours):
    """torch's class alone. The average is kept beside it, where no save can harm it."""

    def __init__(self, alone, seed=0):
        super().__init__(alone.history, seed)
        self.alone, self.averages = alone, {}
        pairs = zip(self.optimizer.param_groups, settings(self.optimizer), strict=True)
        groups = [{"params": group["params"], **values} for group, values in pairs]
        cls = getattr(torch.optim, self.history.name)
        self.optimizer = cls(groups, **self.history.optimizer.get("args", {}))

    def add_scheduler(self):
        self.scheduler = self.scheduler or Replay(self.optimizer, self.alone.trace)

    def settings_to_add(self):
        return self.alone.added[len(self.added)]

    def step(self, t):
        self.scheduler.load_state_dict({"t": t})
        grads, before = self.alone.trace[t][1], weights(self.model)
        self.call_step(grads)
        if not grads:  # A skipped step leaves its gradients, as under a GradScaler.
            self.model.a.weight.grad = torch.zeros_like(self.model.a.weight)
        for name in grads if "weight_average" in self.history.optimizer else ():
            wide = torch.promote_types(before[name].dtype, torch.float32)
            average = self.averages.setdefault(name, before[name].to(wide))
            average.lerp_(self.model.get_parameter(name).detach().to(wide), 1 - DECAY)

    def result(self):
        live = weights(self.model)
        average = live | {name: each.to(self.history.dtype) for name, each in self.averages.items()}
        return live, average, self.alone.optimizer.skipped_steps

    def inherit(self, saver):
        self.averages = copy.deepcopy(saver.averages)


def settings(optimizer):
    ours = {"params", "param_names", "name", "initial_lr", "optim_factory"}
    return [{k: v for k, v in group.items() if k not in ours} for group in optimizer.param_groups]


def started(run):
    run.add_scheduler()
    if run.history.added_at == 0:
        run.add_group()
    return run


def resume(saver, run, lenient):
    """`lenient` has DCP ask only for the state that was saved."""
    history = saver.history
    if not history.builds_scheduler_late:
        run.add_scheduler()
    if history.added_at is not None and history.added_at <= history.saved_at:
        run.add_group()
    run.inherit(saver)
    if history.medium == "pickle":
        run.model, run.optimizer, run.scheduler = pickle.loads(pickle.dumps(saver.parts()))
        return
    is_dcp = "dcp" in history.medium
    options = StateDictOptions(flatten_optimizer_state_dict=history.medium == "flat dcp")

    def state_of(owner, part):
        if is_dcp and part == "optimizer":
            return get_optimizer_state_dict(owner.model, owner.optimizer, options=options)
        return getattr(owner, part).state_dict()

    saved = {part: state_of(saver, part) for part in history.order if getattr(saver, part)}
    with tempfile.TemporaryDirectory() as folder:
        if is_dcp:
            dcp.save(saved, checkpoint_id=folder)
        for part in saved:
            if part == "scheduler":
                run.add_scheduler()
            state = state_of(run, part) if is_dcp else through_disk(saved[part])
            if lenient and part == "optimizer" and history.medium == "dcp":
                held = saved[part]["state"]
                state["state"] = {
                    name: {
                        key: torch.empty_like(value) for key, value in held.get(name, {}).items()
                    }
                    for name, _ in run.model.named_parameters()
                }
            if is_dcp:
                dcp.load({part: state}, checkpoint_id=folder)
            if is_dcp and part == "optimizer":
                set_optimizer_state_dict(run.model, run.optimizer, state, options=options)
            else:
                getattr(run, part).load_state_dict(state)


def outcome(make, lenient=False):
    """How the saved run and the resumed one end, or else the error."""
    saver, resumed = started(make(0)), make(1)
    saver.train(range(saver.history.saved_at))
    try:
        resume(saver, resumed, lenient)
        for run in (saver, resumed):
            run.train(range(saver.history.saved_at, STEPS))
    except (Exception, dcp.CheckpointException) as error:
        lines = str(error).strip().splitlines()
        return f"{type(error).__name__}: {lines[-1] if lines else ''}"
    return saver.result(), resumed.result()


def is_same(ours, theirs):
    if isinstance(ours, str) or isinstance(theirs, str):  # The first missing key may be another.
        return str(ours).partition(" state_dict: ")[0] == str(theirs).partition(" state_dict: ")[0]
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        return True
    return False


def verdict(history):
    """`agreed`, `torch` or `ours`, and for the last two what happened."""
    alone = started(Ours(history))
    alone.train(range(STEPS))
    ours = outcome(lambda seed: Ours(history, seed))
    if is_same(ours, (alone.result(),) * 2):
        return "agreed", ""
    controls = (outcome(lambda seed: Bare(alone, seed), lenient) for lenient in (False, True))
    if "left out the saved" in str(ours):  # Rightly refused only where torch loses that state.
        return "ours" if is_same(next(controls), (alone.result(),) * 2) else "torch", ours
    whose = "torch" if any(is_same(ours, control) for control in controls) else "ours"
    if isinstance(ours, str):
        return whose, ours
    return whose, "the resumed run differs" if is_same(
        ours[0], alone.result()
    ) else "saving differs"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        whose, what = verdict(history := random_history(seed))
        counts[whose] += 1
        if what:
            print(seed, whose, history.name, history.medium, history.dtype, what, sep="\t")
    print(dict(counts))
