"""Slow float64 references, written from the formulas. They share no code with the packages."""

import math

import torch

JORDAN = [(3.4445, -4.7750, 2.0315)]
POLAR_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]


def newton_schulz(x, rows=POLAR_EXPRESS, dtype=torch.float64):
    """The textbook loop on one matrix. In bfloat16 it is the yardstick for 16-bit kernels."""
    if x.shape[0] > x.shape[1]:
        return newton_schulz(x.T, rows, dtype).T
    x = x.double()
    x = (x / x.norm() if x.any() else x).to(dtype)
    for a, b, c in rows:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.double()


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


SPECTRA = {
    "flat": lambda k: torch.ones_like(k),
    "1/k": lambda k: 1 / k,
    "1/k^2": lambda k: 1 / k**2,
    "exponential": lambda k: torch.exp(-16 * k / len(k)),
    "rank-1": lambda k: (k <= 1).double(),
    "rank-8": lambda k: (k <= 8).double(),
    "one-spike": lambda k: torch.where(k == 1, 1.0, 1e-3).double(),
}


def matrix_with_spectrum(name, rows, cols, seed=0):
    generator = torch.Generator().manual_seed(seed)
    n = min(rows, cols)
    u, v = (
        torch.linalg.qr(torch.randn(side, n, dtype=torch.float64, generator=generator)).Q
        for side in (rows, cols)
    )
    return ((u * SPECTRA[name](torch.arange(1.0, n + 1, dtype=torch.float64))) @ v.T).float()


def clip_factor(grads, max_norm):
    norm = math.sqrt(sum(float(g.double().square().sum()) for g in grads))
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


# Each rule takes float64 `w` and `g`, and a dict that it keeps its state in; it returns the new w.


def adamw(w, g, state, *, lr, betas, eps, weight_decay):
    k = state["k"] = state.get("k", 0) + 1
    m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    update = m / (1 - betas[0] ** k) / ((v / (1 - betas[1] ** k)).sqrt() + eps)
    return w * (1 - lr * weight_decay) - lr * update


def adam(w, g, state, *, weight_decay, **settings):
    return adamw(w, g + weight_decay * w, state, weight_decay=0, **settings)


def ema_adamw(w, g, state, *, ema_decay, **settings):
    average, w = state.get("ema", w), adamw(w, g, state, **settings)
    decay = min(ema_decay, (1 + state["k"]) / (10 + state["k"]))
    state["ema"] = decay * average + (1 - decay) * w
    return w


def sgd(w, g, state, *, lr, momentum, nesterov, weight_decay):
    g = g + weight_decay * w
    b = state["b"] = momentum * state.get("b", 0) + g
    return w - lr * (g + momentum * b if nesterov else b)


def adagrad(w, g, state, *, lr, eps, weight_decay):
    g = g + weight_decay * w
    state["sum"] = state.get("sum", 0) + g * g
    return w - lr * g / (state["sum"].sqrt() + eps)


def lamb(w, g, state, *, lr, betas, eps, weight_decay, bias_correction, max_weight_norm):
    k = state["k"] = state.get("k", 0) + 1
    m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    if bias_correction:
        m, v = m / (1 - betas[0] ** k), v / (1 - betas[1] ** k)
    u = m / (v.sqrt() + eps) + weight_decay * w
    w_norm, u_norm = min(float(w.norm()), max_weight_norm or math.inf), float(u.norm())
    return w - lr * (w_norm / (u_norm + eps) if w_norm and u_norm else 1.0) * u


def muon(w, g, state, *, lr, weight_decay, momentum=0.95, nesterov=True, scale=None, rows=None):
    """On an (out, rest) matrix. `scale` defaults to the one that matches AdamW's RMS."""
    b = state["b"] = momentum * state.get("b", 0) + g
    direction = (g + momentum * b if nesterov else b).flatten(1)
    scale = scale or 0.2 * math.sqrt(max(direction.shape))
    orthogonal = newton_schulz(direction, rows or POLAR_EXPRESS).reshape(w.shape)
    return w * (1 - lr * weight_decay) - lr * scale * orthogonal


def normuon(w, g, state, *, lr, weight_decay, normuon_beta2=0.95, **settings):
    scale = 0.2 * math.sqrt(max(g.flatten(1).shape))
    o = -muon(0 * w, g, state, lr=1, weight_decay=0, scale=1, **settings).flatten(1)
    squares = (o * o).mean(1, keepdim=True)
    v = state["v"] = normuon_beta2 * state.get("v", 0) + (1 - normuon_beta2) * squares
    p = o / (v.sqrt() + 1e-8)
    return w * (1 - lr * weight_decay) - lr * scale * (p * o.norm() / p.norm()).reshape(w.shape)


def lion(w, g, state, *, lr, betas, weight_decay):
    m = state.get("m", 0)
    state["m"] = betas[1] * m + (1 - betas[1]) * g
    return w * (1 - lr * weight_decay) - lr * (betas[0] * m + (1 - betas[0]) * g).sign()


def adafactor(w, g, state, *, lr, weight_decay, beta2_decay, eps, d, **switches):
    if not w.numel():
        return w
    k = state["k"] = state.get("k", 0) + 1
    gain, floor = k**beta2_decay, 2.0**-23 if eps[0] is None else eps[0]

    def running(key, value):
        state[key] = (1 - gain) * state.get(key, 0) + gain * value
        return state[key]

    if g.ndim < 2:
        v = running("v", g * g)
    else:
        r, c = (running(dim, (g * g).mean(dim, keepdim=True)) for dim in (-1, -2))
        v = r @ c / r.mean(-2, keepdim=True).clamp_min(floor)
    u = g / v.clamp_min(floor**2).sqrt()
    size = min(lr, k**-0.5) if switches["relative_step"] else lr
    size *= max(eps[1], float(w.square().mean().sqrt())) if switches["scale_parameter"] else 1
    return w * (1 - lr * weight_decay) - size * u / max(1, float(u.square().mean().sqrt()) / d)


def cautious(rule):
    """The same rule, decaying only where its move and the weight have the same sign."""

    def step(w, g, state, *, lr, weight_decay, **settings):
        moved = rule(w, g, state, lr=lr, weight_decay=0, **settings)
        return moved - lr * weight_decay * w * ((w - moved) * w >= 0)

    return step
