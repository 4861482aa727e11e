"""Muon's keys, in two spellings: one rate for everything, or one for each half."""

from __future__ import annotations

from dataclasses import MISSING, dataclass

from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import Settings, at_most_one, setting
from optim_factory.errors import ConfigError
from optim_factory.registry import register_optimizer_config
from optim_kernels import coefficients


@dataclass
class SplitConfig(Settings):
    """A fused weight, such as QKV, that Muon treats as separate matrices."""

    match: str = setting(MISSING, "A regex, matched from the start of the name.", regex=True)
    sizes: list[int] | None = setting(None, "The output size of each matrix.", gt=0)
    parts: int | None = setting(None, "The number of equal matrices.", gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_most_one(self, "sizes", "parts")
        if not (self.sizes or self.parts):
            raise ConfigError("says nothing about where to cut", fix="Give `sizes` or `parts`.")


@dataclass
class MuonKeys(OptimizerConfig):
    """What `muon` and `dmuon` share: momentum, Newton-Schulz, the update's size and routing."""

    momentum: float = setting(0.95, "The decay rate of the momentum buffer.", ge=0, lt=1)
    nesterov: bool = setting(True, "Orthogonalize the look-ahead rather than the buffer.")
    ns_steps: int = setting(5, "Newton-Schulz iterations.", ge=1, le=100)
    ns_backend: str = setting(
        "gram", "Iterate on the Gram matrix, or on the matrix itself.", choices=("gram", "direct")
    )
    ns_coefficients: str | list[tuple[float, float, float]] = setting(
        "default", "`default` (`polar_express`), `jordan` (`wallx_muon`), or a list of triples."
    )
    ns_dtype: str = setting(
        "auto",
        "The dtype of the iteration.",
        choices=("auto", "float32", "bfloat16", "float16", "float64"),
    )
    ns_kernel: str = setting(
        "auto",
        "The back end of the iteration.",
        choices=("auto", "portable", "cpu", "triton", "npu"),
    )
    update_scale: str = setting(
        "match_adamw",
        "Size the update like AdamW's, or by the root of outputs over inputs.",
        choices=("match_adamw", "original"),
    )
    matched_adamw_rms: float = setting(0.2, "The update's RMS under `match_adamw`.", gt=0)
    muon_include: list[str] = setting([], "Regexes of names to send to Muon.", regex=True)
    muon_exclude: list[str] = setting([], "Regexes of names to send to AdamW.", regex=True)
    splits: list[SplitConfig] = setting([], "Fused weights to treat as separate matrices.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ns_coefficients, str):
            self.ns_coefficients = self.ns_coefficients.lower()
        try:
            coefficients.resolve(self.ns_coefficients, self.ns_steps)
        except ValueError as error:
            problem = str(error).rstrip(".")
            raise ConfigError(problem, key="ns_coefficients", value=self.ns_coefficients) from None


@register_optimizer_config("muon")
@dataclass
class MuonConfig(MuonKeys):
    """Muon for hidden matrices and AdamW for the rest, with one rate and one decay for both."""

    optimizer_type: str = setting("muon", "The registered update rule.")
    weight_decay: float = setting(0.0, "Each update shrinks a weight by lr times this.", ge=0)
    betas: tuple[float, float] = setting((0.9, 0.95), "AdamW's moment decay rates.", ge=0, lt=1)
    eps: float = setting(1e-8, "Added to the root of AdamW's second moment.", ge=0)
    adamw_lr: float | None = setting(None, "AdamW's rate. Omitted: `learning_rate`.", ge=0)
    adamw_weight_decay: float | None = setting(
        None, "AdamW's decay. Omitted: `weight_decay`.", ge=0
    )


@register_optimizer_config("dmuon")
@dataclass
class DMuonConfig(MuonKeys):
    """The same rule as `muon` with wall-x's keys: a rate and a decay for each half."""

    optimizer_type: str = setting("dmuon", "The registered update rule.")
    muon_lr: float = setting(0.02, "Muon's rate, where there are no lr groups.", ge=0)
    muon_weight_decay: float = setting(0.0, "Muon's decay.", ge=0)
    adamw_lr: float = setting(1e-3, "AdamW's rate, where there are no lr groups.", ge=0)
    adamw_betas: tuple[float, float] = setting(
        (0.9, 0.999), "AdamW's moment decay rates.", ge=0, lt=1
    )
    adamw_weight_decay: float = setting(0.01, "AdamW's decay.", ge=0)
    adamw_eps: float = setting(1e-8, "Added to the root of AdamW's second moment.", ge=0)
