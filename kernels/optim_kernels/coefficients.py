"""The (a, b, c) of each Newton-Schulz step, which maps a singular value x to ax + bx³ + cx⁵."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

Row = tuple[float, float, float]
Coefficients = str | Sequence[Sequence[float]]

# Keller Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
JORDAN: Row = (3.4445, -4.7750, 2.0315)

# Amsel, Persson, Musco and Gower, "The Polar Express" (arXiv 2505.16932).
POLAR_EXPRESS: tuple[Row, ...] = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
_SMALLEST = 1e-3  # The table is the fit for singular values in [1e-3, 1].
_CUSHION = 0.02407327424182761  # Fitting below this share of the top sends middle values to 0.
_SAFETY = 1.05  # Rounding may push a singular value this far past its bound.
_CONVERGED: Row = (15 / 8, -10 / 8, 3 / 8)
_GRID = 256

NAMES = ("default", "polar_express", "jordan", "wallx_muon")


def resolve(coefficients: Coefficients, steps: int) -> tuple[Row, ...]:
    """One row for each step, from a name or from a list of one triple or of `steps` triples."""
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
        raise ValueError(f"Newton-Schulz needs a whole number of steps, at least 1, not {steps!r}")
    if coefficients in ("default", "polar_express"):
        return _polar_express(steps)
    if coefficients in ("jordan", "wallx_muon"):
        return (JORDAN,) * steps
    if isinstance(coefficients, str):
        raise ValueError(f"no coefficients are named {coefficients!r}; use one of {NAMES}")
    try:
        rows = tuple((float(a), float(b), float(c)) for a, b, c in coefficients)
    except (TypeError, ValueError):
        raise ValueError("coefficients must be a name or a list of [a, b, c] triples") from None
    if not all(math.isfinite(value) for row in rows for value in row):
        raise ValueError("coefficients must be finite")
    if len(rows) not in (1, steps):
        raise ValueError(f"got {len(rows)} triples for {steps} steps; give one, or one a step")
    return rows * (steps // len(rows))


def top_singular_values(rows: Sequence[Row]) -> list[float]:
    """The largest that any input of norm 1 has before each step, or inf once they diverge."""
    tops = [1.0]
    for row in rows[:-1]:
        grid = (tops[-1] * i / _GRID for i in range(_GRID + 1))
        tops.append(max(abs(_evaluate(x, row)) for x in grid) if tops[-1] < 1e6 else math.inf)
    return tops


@functools.cache
def _polar_express(steps: int) -> tuple[Row, ...]:
    rows = POLAR_EXPRESS if steps == len(POLAR_EXPRESS) else fit(steps, _reach(steps))
    return tuple((a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in rows)


def _reach(steps: int) -> float:
    """The smallest singular value that `steps` steps bring as near to 1 as the table does.

    A truncated table would overshoot to nearly 2. Steps beyond the table's tighten the result.
    """
    if steps >= len(POLAR_EXPRESS):
        return _SMALLEST
    goal = functools.reduce(_evaluate, POLAR_EXPRESS, _SMALLEST)
    low, high = _SMALLEST, 1.0
    for _ in range(20):
        middle = math.sqrt(low * high)
        reached = functools.reduce(_evaluate, fit(steps, middle), middle)
        low, high = (middle, high) if reached < goal else (low, middle)
    return high


def fit(steps: int, low: float) -> tuple[Row, ...]:
    """Greedily, the quintics that bring singular values in [low, 1] nearest to 1."""
    high, rows = 1.0, []
    for _ in range(steps):
        a, b, c = row = _minimax_quintic(max(low, _CUSHION * high), high)
        centre = 2 / (_evaluate(low, row) + _evaluate(high, row))
        rows.append((a * centre, b * centre, c * centre))
        low = _evaluate(low, rows[-1])
        high = 2 - low
    return tuple(rows)


def _minimax_quintic(low: float, high: float) -> Row:
    """Remez exchange: the error alternates at both ends and at the two turning points."""
    if high - low < 1e-3:  # The system below turns singular as the interval closes.
        return _CONVERGED
    inner = [(3 * low + high) / 4, (low + 3 * high) / 4]
    for _ in range(8):
        rows = [[x, x**3, x**5, (-1) ** i] for i, x in enumerate([low, *inner, high])]
        system = torch.tensor(rows, dtype=torch.float64, device="cpu")
        a, b, c, _ = torch.linalg.solve(system, system.new_ones(4)).tolist()
        root = math.sqrt(9 * b * b - 20 * a * c)
        inner = [math.sqrt((-3 * b + sign * root) / (10 * c)) for sign in (-1, 1)]
    return a, b, c


def _evaluate(x: float, row: Row) -> float:
    a, b, c = row
    return a * x + b * x**3 + c * x**5
