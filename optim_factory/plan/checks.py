"""Models that cannot be planned as they stand."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from optim_factory._compat import is_fsdp1_parameter
from optim_factory.config import MatrixKeys, OptimizerConfig
from optim_factory.errors import ConfigError, listed
from optim_factory.plan.structure.networks import Networks
from optim_factory.plan.structure.tree import Param, Tree


def check_model(tree: Tree, config: OptimizerConfig) -> None:
    if lazy := [p.name for p in tree.params if is_lazy(p.tensor)]:
        raise ConfigError(
            f"lazy modules have not made their parameters yet ({listed(lazy)})",
            fix="Run one forward pass before building the optimizer.",
            key="optimizer",
        )
    trainable = [param for param in tree.params if param.tensor.requires_grad]
    if not trainable:
        state = f"all {len(tree.params)} of its parameters are frozen"
        raise ConfigError(
            f"the model has nothing to train: {state if tree.params else 'it has no parameters'}",
            fix="Set requires_grad on the parameters to train, and register them in the model.",
            key="optimizer",
        )
    needs_shapes: dict[str, object] = {
        "optimizer_type": isinstance(config, MatrixKeys),
        "no_decay_1d": config.no_decay_1d,
        "width": config.width,
        "lr_groups": any(group.roles for group in config.lr_groups or ()),
    }
    key = next((key for key, is_set in needs_shapes.items() if is_set), None)
    if isinstance(tree.root.module, Networks) and not tree.root.children:
        _check_bare_parameters(trainable, config, needs_shapes)
    shapeless = (
        p for p in trainable if is_fsdp1_parameter(p.tensor) and id(p.tensor) not in tree.flattened
    )
    if key and any(shapeless):
        raise ConfigError(
            "FSDP1 has flattened the parameters, so that each looks like a vector",
            fix="Set use_orig_params=True and pass the wrapped model, or use FSDP2 (fully_shard).",
            key=f"optimizer.{key}",
            value=getattr(config, key),
        )


def _check_bare_parameters(
    params: list[Param], config: OptimizerConfig, needs_shapes: dict[str, object]
) -> None:
    """A list such as `list(model.parameters())` does not show what each parameter is for."""
    needs_modules = needs_shapes | {"no_decay_1d": False}
    needs_modules["no_decay_norms_and_biases"] = config.no_decay_norms_and_biases
    key = next((key for key, is_set in needs_modules.items() if is_set), None)
    if key and len(params) > 1 and any(len(param.shape) > 1 for param in params):
        raise ConfigError(
            "has to tell embeddings, output heads and norm layers from hidden layers, which bare "
            "parameters do not show",
            fix="Pass the modules in place of their parameters.",
            key=f"optimizer.{key}",
            value=getattr(config, key),
        )


def check_can_freeze(params: list[Param]) -> None:
    """DDP and FSDP1 decide when they wrap a model which gradients to wait for. FSDP2 does not."""
    for param in params:
        wrappers = (shell for node in param.sites[0][0].lineage() for shell in node.wrappers)
        under_ddp = any(isinstance(shell, DistributedDataParallel) for shell in wrappers)
        if under_ddp or is_fsdp1_parameter(param.tensor):
            raise ConfigError(
                f"it is too late to freeze {param.name}: {'DDP' if under_ddp else 'FSDP1'} "
                "already expects its gradient",
                fix="Call optim_factory.freeze(model, cfg) before wrapping the model.",
                key="optimizer.train_action_expert_only",
                value=True,
            )
