"""The keys that every matrix rule takes."""

from __future__ import annotations

from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any, ClassVar, Literal

from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.optimizer import OptimizerConfig
from optim_factory.config.settings import Settings, at_most_one, setting
from optim_factory.errors import ConfigError
from optim_kernels.newton_schulz import coefficients


@dataclass
class SplitConfig(Settings):
    """A fused weight, such as QKV, that Muon treats as separate matrices."""

    match: str = setting(MISSING, "A regex, matched from the start of the name.", regex=True)
    sizes: list[int] | None = setting(None, "The output size of each matrix.", gt=0)
    parts: int | None = setting(None, "The number of equal matrices.", gt=0)
    _: KW_ONLY
    per_head: bool = setting(False, "Make each attention head a matrix of its own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        at_most_one(self, "sizes", "parts")
        if not (self.sizes or self.parts or self.per_head):
            raise ConfigError(
                "says nothing about where to cut", fix="Give `sizes` or `parts`, or set `per_head`."
            )


def ns_backend_setting(default: str) -> Any:
    """The key `ns_backend`, whose default differs between rules."""
    return setting(
        default,
        "`gram` iterates on the Gram matrix, and `direct` on the matrix itself. `fast` has its own "
        "polynomial and takes fewer products. `auto` is `fast` where that is measured to be "
        "quicker, unless you change `ns_steps` or `ns_coefficients`, and `gram` elsewhere.",
        choices=("auto", "gram", "direct", "fast"),
    )


@dataclass
class MatrixKeys(OptimizerConfig):
    """Momentum, Newton-Schulz, the update's size, and which parameters are matrices."""

    build_only_keys: ClassVar[tuple[str, ...]] = (
        *("ns_dtype", "ns_kernel", "muon_include", "muon_exclude", "splits"),
        *("muon_lr", "muon_weight_decay", "adamw_lr", "adamw_weight_decay"),  # Of subclasses.
    )

    momentum: float = setting(0.95, "The decay rate of the momentum buffer.", ge=0, lt=1)
    nesterov: bool = setting(True, "Use Nesterov momentum.")
    ns_steps: int = setting(5, "Newton-Schulz iterations.", ge=1, le=100)
    ns_backend: str = ns_backend_setting("gram")
    ns_coefficients: str | list[tuple[float, float, float]] = setting(
        "default", "`default` (`polar_express`), `jordan` (`wallx_muon`), or a list of triples."
    )
    ns_dtype: str = setting(
        "auto",
        "The dtype of Newton-Schulz's products. `auto` goes by the hardware and the shape.",
        choices=("auto", "float32", "bfloat16", "float16", "float64"),
    )
    ns_kernel: str = setting(
        "auto",
        "The kernels that run Newton-Schulz.",
        choices=("auto", "portable", "cpu", "triton", "npu"),
    )
    update_scale: str = setting(
        "match_adamw",
        "Size the update like AdamW's, or by the root of outputs over inputs. `original` keeps "
        "that root at 1 or more.",
        choices=("match_adamw", "original", "spectral_unclamped"),
    )
    matched_adamw_rms: float = setting(0.2, "The update's RMS under `match_adamw`.", gt=0)
    muon_include: list[str] = setting([], "Regexes of names to send to Muon.", regex=True)
    muon_exclude: list[str] = setting([], "Regexes of names to send to AdamW.", regex=True)
    splits: Literal["auto"] | list[Literal["auto"] | SplitConfig] = setting(
        [], "Fused weights to treat as separate matrices. `auto` finds QKV and gate-up weights."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ns_coefficients, str):
            self._respell("ns_coefficients", self.ns_coefficients.lower())
        try:
            rows = coefficients.resolve(self.ns_coefficients, self.ns_steps)
        except ValueError as error:
            problem = str(error).rstrip(".")
            raise ConfigError(problem, key="ns_coefficients", value=self.ns_coefficients) from None
        if self.ns_backend == "fast" and rows != coefficients.resolve("default", 5):
            key = "ns_coefficients" if self.ns_steps == 5 else "ns_steps"
            raise ConfigError(
                "has no effect under ns_backend: fast, which has its own polynomial",
                fix=f"Remove `{key}`, or use ns_backend: gram.",
                key=key,
                value=getattr(self, key),
            )

    def _check_group(self, group: LRGroupConfig) -> None:
        """Every key of a group applies, `adamw_lr` included."""
