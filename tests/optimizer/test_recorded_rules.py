"""Rules that a recording would get wrong. Each parameter must move as it does when it is alone."""

import collections
import functools
import itertools
import math
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from optim_factory import Rule, StateSpec
from optim_factory.optimizer.step.formulas import Recorder
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.test_compile import counted_calls
from tests.optimizer.test_own_rules import own, register


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)


def stepped(grads, steps=2):
    """Where parameters with these gradients end, if they start at zero."""
    model = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
    optimizer = own(model)
    torch.manual_seed(1)
    for step in range(1, steps + 1):
        for param, grad in zip(model, grads, strict=True):
            param.grad = grad * step
        optimizer.step()
    return torch.stack(list(model)).detach()


def rule_of(direction, **state):
    members = {
        "state": lambda *_: {"m": StateSpec(), **state},
        "passes": lambda _: [lambda p: p.add_up("squares", p.grad.square())],
        "direction": lambda _, p: direction(p, p.state["m"], p.sums["squares"]),
    }
    return type("Own", (Rule,), members)


def accumulate(m: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return m.add_(grad)


def root(squares: torch.Tensor) -> torch.Tensor:
    return squares.sqrt()


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        return torch.jit.script(function)


GRADS = torch.linspace(-2, 3, 24).view(4, 2, 3)
RULES = {
    "a sum as alpha": rule_of(lambda p, m, total: m.add_(p.grad, alpha=total.rsqrt())),
    "a sum as one bound": rule_of(lambda p, m, total: p.grad.clamp(0.0, total / 20)),
    "a sum as a fill value": rule_of(lambda p, m, total: torch.full_like(m, total)),
    "TorchScript in place": rule_of(lambda p, m, total: scripted(accumulate)(m, p.grad)),
    "TorchScript on a sum": rule_of(lambda p, m, total: p.grad / scripted(root)(total)),
    "a sum that scales bfloat16": rule_of(lambda p, m, total: p.grad.bfloat16() * total),
    "float64 state": rule_of(
        lambda p, m, total: m.lerp_(p.grad / p.state["r"].add_(total).to(m.dtype), 0.5),
        r=StateSpec((), torch.float64),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_parameter_moves_as_it_does_alone(name, monkeypatch):
    register(RULES[name])
    actual = stepped(GRADS)
    assert torch.equal(actual, torch.cat([stepped([grad]) for grad in GRADS]))
    monkeypatch.setattr(Recorder, "formulas", lambda *_: ValueError())
    torch.testing.assert_close(actual, stepped(GRADS))


COUNT = 0


def from_a_global():
    global COUNT
    COUNT += 1
    return COUNT


def from_a_closure():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


def from_an_import():
    from numpy import random

    return random.rand()


class Counter:
    count = 0

    def __call__(self):
        type(self).count += 1
        return self.count


def increased(counts):
    counts[0] += 1
    return int(counts[0])


def with_setattr(box):
    setattr(box, "count", box.count + 1)  # noqa: B010
    return box.count


def extended(history):
    history += [0]
    return len(history)


def from_its_attribute():
    return from_its_attribute.coin.gauss(0, 1)


class Noise:
    def __iter__(self):
        yield from_a_global()

    def draw_count(self):
        return from_a_global()

    @functools.cached_property
    def source(self):
        return from_a_global


def sources():
    """Functions with a side effect. Each call of this starts them all anew."""
    global COUNT
    COUNT = Counter.count = 0
    random.seed(0)
    np.random.seed(0)
    generator, coin, history = np.random.default_rng(0), random.Random(0), []
    from_its_attribute.coin = coin
    counter, stream = itertools.count(), (n for n in range(99))
    queue, box = collections.deque(range(99)), types.SimpleNamespace(count=0)
    return {
        "random": lambda: random.random(),
        "a coin": lambda: coin.random() < 0.7,
        "numpy.random": lambda: np.random.rand(),
        "a function of numpy.random": np.random.rand,
        "a NumPy generator": lambda: generator.normal(),
        "an import": from_an_import,
        "a global": from_a_global,
        "a closure": from_a_closure(),
        "a class attribute": Counter(),
        "a decorated function": torch.no_grad()(from_a_global),
        "setattr": lambda: with_setattr(box),
        "a list": lambda: history.append(0) or len(history),
        "a list under a local name": lambda: extended(history),
        "a function's attribute": from_its_attribute,
        "a computed name": lambda kind="count": getattr(Noise(), f"draw_{kind}")(),
        "an iterable": lambda: sum(Noise()),
        "a cached property": lambda: Noise().source(),
        "a bound method": list(range(99)).pop,
        "a dict": functools.partial(increased, {0: 0}),
        "an array": lambda counts=np.zeros(1): increased(counts),  # noqa: B008
        "a tensor": functools.partial(increased, torch.zeros(1)),
        "a deque": lambda: queue.popleft(),
        "an iterator": lambda: next(counter),
        "a generator": lambda: next(stream),
    }


@pytest.mark.parametrize("name", sources())
def test_a_side_effect_happens_exactly_once_for_each_parameter(name):
    register(rule_of(lambda p, m, total: p.grad * draw()))
    draw = sources()[name]
    optimizer = own(model := nn.ParameterList(torch.zeros(1) for _ in range(6)))
    draw = sources()[name]  # The build has tried the rule.
    for param in model:
        param.grad = torch.ones(1)
    optimizer.step()
    draw = sources()[name]
    expected = [-float(draw()) for _ in model]
    assert [param.item() for param in model] == pytest.approx(expected)


SIGNS = {"hard": torch.sign, "soft": lambda x: x / (x.abs() + 1)}


@functools.cache
def cached_root(step):
    return math.sqrt(step)


def test_helpers_tables_and_decorators_do_not_prevent_a_recording(monkeypatch):
    class Base(Rule):
        def __init__(self, config):
            super().__init__(config)
            self.gains = [np.float64(0.5), 2]

        @property
        def gain(self):
            return np.sqrt(sum(each**2 for each in self.gains))

        @staticmethod
        def squash(x, kind="soft"):
            return SIGNS[kind](x)

        def direction(self, p):
            return self.squash(p.grad) * self.gain

    class Own(Base):
        @torch.no_grad()
        def direction(self, p):
            return super().direction(p) / cached_root(p.step)

    register(Own)
    optimizer = own(model := nn.ParameterList(map(torch.clone, GRADS)))
    for param in model:
        param.grad = torch.ones_like(param)
    calls = counted_calls(monkeypatch)
    optimizer.step()
    assert calls == [1]


SCRIPT = """
import functools
from optim_factory import Rule, StateSpec

config, losses, GAINS = {"optimizer_type": "own"}, [], [0.5, 2]

def step():
    losses.append(0)

class Own(Rule):
    def state(self, shape):
        return {"m": StateSpec()}

    @staticmethod
    def half(x):
        return x / 2

    @classmethod
    def twice(cls, x):
        return x * 2

    scaled = functools.partial(lambda x, gain: x * gain, gain=3)

    def direction(self, p):
        %s
        return p.state["m"]
"""


@pytest.mark.parametrize(
    "line",
    [
        "p.state['m'].add_(p.grad / p.step)",
        "p.state['m'] = p.grad * self.config.learning_rate",
        "p.state['m'] = self.half(p.grad) + self.twice(p.grad)",
        "p.state['m'] += self.scaled(p.grad)",
        "p.state['m'].copy_(p.grad.add(GAINS[0]))",
        "p.state['m'].add_(p.grad, alpha=getattr(self.config, 'gain', 1))",
    ],
)
def test_an_ordinary_rule_in_a_training_script_is_recorded(line, monkeypatch):
    """The script's globals `step` and `config` are not the attributes of those names."""
    exec(SCRIPT % line, script := {"__name__": "train"})
    register(script["Own"])
    calls = counted_calls(monkeypatch)
    optimizer = own(model := nn.ParameterList(map(torch.clone, GRADS)))
    for param in model:
        param.grad = torch.ones_like(param)
    calls.clear()
    optimizer.step()
    assert calls == [1]


def test_each_chunk_of_a_float64_parameter_gets_the_sum_unchanged():
    register(rule_of(lambda p, m, total: p.grad / total.sqrt_()))
    grad = torch.ones(3, 1 << 19, dtype=torch.float64)
    torch.testing.assert_close(stepped([grad], steps=1)[0], -grad / grad.norm())


def test_the_build_never_refuses_a_rule_for_tossing_a_coin():
    register(rule_of(lambda p, m, total: p.grad * (random.random() < 0.9)))
    for seed in range(8):
        random.seed(seed)
        own(nn.Linear(1, 1))


def test_each_parameter_gets_the_next_number_from_torchs_generator():
    register(rule_of(lambda p, m, total: torch.randn(()) * p.grad))
    actual = stepped(GRADS, steps=1)
    torch.manual_seed(1)
    assert torch.equal(actual, -torch.stack([torch.randn(()) * grad for grad in GRADS]))


@pytest.mark.parametrize("name", ["number", "items"])
def test_a_rule_that_changes_its_attributes_is_called_once_for_each_parameter(name):
    class Counting(Rule):
        def __init__(self, config):
            super().__init__(config)
            self.number, self.items = 0, []

        def direction(self, p):
            if name == "number":
                self.number += 1
            else:
                self.items.append(p.step)
            return p.grad * (self.number + len(self.items))

    register(Counting)
    assert stepped(torch.ones(4, 1), steps=1).flatten().tolist() == [-1, -2, -3, -4]


@pytest.mark.parametrize("count", [1, 4])
def test_assigned_state_may_be_the_old_value_of_other_state(count):
    def delayed(p, m, total):
        oldest = p.state["older"].detach()
        p.state["m"], p.state["older"] = p.grad, m
        return oldest

    register(rule_of(delayed, older=StateSpec()))
    assert torch.equal(stepped(GRADS[:count], steps=3), -GRADS[:count])


def test_a_rule_is_recorded_in_inference_mode(monkeypatch):
    register(rule_of(lambda p, m, total: m.add_(p.grad)))
    optimizer = own(model := nn.ParameterList(map(torch.clone, GRADS)))
    for param in model:
        param.grad = torch.ones_like(param)
    calls = counted_calls(monkeypatch)
    with torch.inference_mode():
        optimizer.step()
    assert len(calls) == 2  # The pass, and `direction`.


def test_a_rules_sums_do_not_depend_on_the_thread_count(request):
    """A row is cut into runs, and `wide_sum` adds up a short run in float32."""
    register(rule_of(lambda p, m, total: p.grad * (total - total.floor())))
    grad = torch.zeros(1, (1 << 18) + 30_000)
    grad[0, -30_000:] = torch.linspace(0.1, 3, 30_000).tan().sin()
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    ends = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ends.append(stepped([grad], steps=8))
    assert torch.equal(*ends)
