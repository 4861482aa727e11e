"""The (a, b, c) of each Newton-Schulz step, which maps a singular value x to ax + bx³ + cx⁵."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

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
_CUSHION = 0.02407327424182761  # A fit below this share of the top maps middle values near 0.
_SAFETY = 1.05  # Rounding may push a singular value this far past its bound.
_CONVERGED: Row = (15 / 8, -10 / 8, 3 / 8)
_GRID = 256

NAMES = ("default", "polar_express", "jordan", "wallx_muon")


class Octic(NamedTuple):
    """A step of degree 17, X ← Z(R)X, whose Z takes three products:

    W = R² − wR,  T = R² − tR,  Y = WT + y_w·W,  F = Y + f_w·W + f_t·T,
    Z = aI + z_yf·YF + z_y·Y + z_w·W + z_t·T.

    The polynomial leaves one of these numbers free, and it is chosen to minimize rounding errors.
    """

    a: float
    w: float
    t: float
    y_w: float
    f_w: float
    f_t: float
    z_yf: float
    z_y: float
    z_w: float
    z_t: float


# The fast method's minimax steps bring [0.0085, 1] to within 0.085 of 1. The first is scaled to
# peak at 1. Rounding may push its input 2% past the bound, and the second's 10%.
OCTICS = (
    Octic(13.66012325, 0.8, 1.425976547, 0.4709265091, -0.1101179808, 0.109069614,
          21910.05455, 1073.734021, -0.5256183946, 26.66909751),
    Octic(9.683381056, 0.825, 1.823872678, 0.8267350847, -0.1725421686, 0.1472430174,
          1409.938008, 189.1176091, -0.003968283404, 10.48145087),
)  # fmt: skip
# bfloat16 can round the first step past that margin. There `fit(2, 0.007)` takes its place, with a
# safety factor of 1.05 and a peak of 1.
OPENING: tuple[Row, ...] = (
    (7.7011507, -19.88863, 13.226526),
    (2.0291229, -1.3751057, 0.24147538),
)
# `fit(5, 0.005)` with a safety factor of 1.02 makes a basis orthonormal. Before the last round of
# subspace iteration it only has to be well conditioned.
_ORTHONORMAL: tuple[Row, ...] = (
    (7.9922622, -21.87244, 15.414038),
    (3.8327763, -2.7325282, 0.50165773),
    (3.1272729, -2.253987, 0.45207508),
    (2.1568904, -1.4860985, 0.37038719),
    (1.8460338, -1.1862049, 0.340448),
)
BASIS = _ORTHONORMAL[:3], _ORTHONORMAL
# `fit(2, 0.1)` with that safety factor, divided by its slope at 0. It leaves small singular values
# unchanged, and brings large ones near 1/12.
CLIP: tuple[Row, ...] = (
    (5.4938181, -13.082911, 8.8158517),
    (0.18202277, -0.12412854, 0.031727015),
)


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
    """Before each step, the largest singular value for any input of norm 1; inf on divergence."""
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
    """The smallest singular value that `steps` steps bring as near to 1 as POLAR_EXPRESS does.

    Its first rows alone would overshoot to nearly 2. More than five steps tighten the result.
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
    """The quintics, fitted one by one, that bring singular values in [low, 1] nearest to 1."""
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
