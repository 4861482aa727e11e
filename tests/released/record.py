"""Writes what a release does into an archive, which every later one is held to.

Copy this folder into a checkout of that release, and run `python -m tests.released.record OUT.zip`
there, on x86-64 with AVX2. Never record an archive again.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

from optim_factory import (
    MuonConfig,
    OptimizerConfig,
    build_optimizer,
    load_config,
    register_optimizer,
    register_optimizer_config,
    registered_optimizers,
    registered_schedulers,
    save_config,
)
from tests.distributed import world
from tests.released.runs import (
    PRECISIONS,
    RULES,
    SAVED_AT,
    STEPS,
    Run,
    config_of,
    defaults_of_types,
    model_of,
)

KERNELS = {
    "cpu/avx2": {"OPTIM_KERNEL": "cpu", "OPTIM_KERNEL_ISA": "avx2"},
    "cpu/plain": {"OPTIM_KERNEL": "cpu", "OPTIM_KERNEL_ISA": "plain"},
    "portable": {"OPTIM_KERNEL": "portable"},
}
DCP_CASES = [(rule, "bfloat16 master", "nested") for rule in RULES]
DCP_CASES += [
    (rule, "float32 native", form) for rule in ("adamw", "muon") for form in ("flat", "bare")
]


def dcp_state(run, form):
    """`bare` is `optimizer.state_dict()` itself, without torch's helpers."""
    if form == "bare":
        return {name: part.state_dict() for name, part in run.parts().items()}
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flat")
    model, optimizer = get_state_dict(run.model, run.optimizer, options=options)
    return {"model": model, "optimizer": optimizer, "scheduler": run.scheduler.state_dict()}


def save_sharded(folder):
    os.chdir(folder)
    run = Run("muon", "bfloat16 master", fully_shard).until(SAVED_AT)
    dcp.save(dcp_state(run, "nested"), checkpoint_id="dcp/sharded")


def users_run():
    """An optimizer that a program registered, after one step."""
    model = model_of()
    optimizer = build_optimizer(model, {"optimizer_type": "released_users"})
    for param in model.parameters():
        param.grad = param.detach().clone()
    optimizer.step()
    return model, optimizer


def register_users():
    register_optimizer_config("released_users")(type("Users", (OptimizerConfig,), {}))
    register_optimizer("released_users")(lambda groups, _: torch.optim.SGD(groups, momentum=0.5))


def record():
    api = {"defaults": defaults_of_types()}
    Path("api.json").write_text(json.dumps(api, indent=1))
    results, checkpoints = {}, {}
    for kernel, variables in KERNELS.items():
        os.environ.update(variables)
        for rule in RULES:
            for precision in PRECISIONS:
                run = Run(rule, precision).until(STEPS)
                results[kernel, rule, precision] = run.result(), run.weights()
    torch.save(results, "results.pt")

    os.environ.update(KERNELS["cpu/plain"])
    for rule in RULES:
        for precision in PRECISIONS:
            parts = Run(rule, precision).until(SAVED_AT).parts()
            checkpoints[rule, precision] = {name: p.state_dict() for name, p in parts.items()}
        save_config(config_of(rule), f"{rule}.yaml")
    torch.save(checkpoints, "checkpoints.pt")
    for rule, precision, form in DCP_CASES:
        run = Run(rule, precision).until(SAVED_AT)
        dcp.save(dcp_state(run, form), checkpoint_id=f"dcp/{rule} {form}")
    world.run(2, save_sharded, Path.cwd())

    # Lightning's `save_hyperparameters` pickles a config, and some programs a whole optimizer.
    configs = [load_config({"optimizer_type": name}) for name in registered_optimizers()]
    configs += [load_config({"scheduler_type": name}) for name in registered_schedulers()]
    configs.append(MuonConfig(splits=[{"match": "qkv", "parts": 3}]))
    runs = {rule: Run(rule, "bfloat16 stochastic").until(SAVED_AT).parts() for rule in RULES}
    register_users()
    torch.save({"configs": configs, "runs": runs, "users": users_run()}, "pickles.pt")
    dcp.save(get_state_dict(*users_run())[1], checkpoint_id="dcp/users")


if __name__ == "__main__":
    from tests.released import record as this  # Other processes find functions by this name.

    archive = Path(sys.argv[1]).resolve().with_suffix("")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        this.record()
        shutil.make_archive(str(archive), "zip", folder)
