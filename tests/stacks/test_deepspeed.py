"""DeepSpeed itself, on two CPU ranks. One job runs a stage's cases, since the import is slow."""

import argparse
import base64
import functools
import itertools
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from optim_factory import CheckpointError, ConfigError, build_optimizer, build_scheduler
from optim_factory.integrations.deepspeed import initialize
from tests.distributed import world
from tests.optimizer.support import FUSED, RULES
from tests.stacks import task
from tests.stacks.task import HALFWAY, STEPS, zero

pytestmark = pytest.mark.stacks

BATCHES = {"train_batch_size": task.BATCH, "gradient_accumulation_steps": 2}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
BF16 = {"bf16": {"enabled": True, "check_grad_overflow": False}}  # `skip_nonfinite` overrules it.
BF16_MASTERS = {
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
}

SETTINGS = {
    **{f"zero{stage}": zero(stage) for stage in range(4)},
    **{f"zero{stage} offloaded": zero(stage, **OFFLOAD) for stage in (1, 2, 3)},
}
NARROW = {
    **{f"zero{stage} fp16": zero(stage) | FP16 for stage in (1, 2, 3)},
    **{f"zero{stage} bf16": zero(stage) | BF16 for stage in (0, 2, 3)},
    "zero1 bf16, summed in fp32": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
}
CASES = [
    *(
        (name, rule)
        for name in SETTINGS
        for rule in (RULES if name == "zero0" else task.FLAT_RULES)
    ),
    *((name, rule) for name in NARROW for rule in ("sgd", "muon")),
]


def start(settings, rule, net=None, **keys):
    return initialize(net or task.model(), task.config(rule, **keys), config=settings | BATCHES)[0]


def train(engine, steps):
    for step in steps:
        for half in (0, 1):
            batch = {key: value.chunk(2)[half] for key, value in task.own_batch(step).items()}
            engine.backward(engine(**batch)["loss"])
            engine.step()


def whole_and_resumed(settings, rule, folder):
    whole, resumed = start(settings, rule), start(settings, rule)
    train(whole, range(HALFWAY))
    whole.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    for engine in (whole, resumed):
        train(engine, range(HALFWAY, STEPS))
    ours = whole.basic_optimizer
    assert ours.skipped_steps == 1
    task.assert_same_bits(
        task.gathered_from_zero(resumed.module), task.gathered_from_zero(whole.module)
    )
    return task.gathered_from_zero(whole.module), ours.kernels


def each_case(stage, folder):
    task.import_deepspeed()
    return {
        (name, rule): whole_and_resumed((SETTINGS | NARROW)[name], rule, folder / name / rule)
        for name, rule in CASES
        if name.startswith(stage)
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return functools.cache(lambda stage: world.launch(2, each_case, stage, folder))


@pytest.mark.parametrize(("name", "rule"), CASES)
def test_it_equals_one_process_and_resumes(job, name, rule):
    outcomes = [each[name, rule] for each in world.results(job(name[:5]))]
    expected = task.one_process(rule, holds_schedule=name != "zero0")
    for final, kernels in outcomes:
        assert rule not in FUSED or "portable" not in str(kernels)
        task.assert_close(final, expected, 1e-4 if name in SETTINGS else 0.04)
    counts = [sum(kernels.get("orthogonalize", {}).values()) for _, kernels in outcomes]
    assert sum(counts) == ("muon" in rule) * task.MATRIX_UPDATES


def made_in_shards(deepspeed, folder):
    whole = task.model().state_dict()
    with deepspeed.zero.Init(
        config_dict_or_path=zero(3) | {"train_batch_size": 2}, dtype=torch.float32
    ):
        net = task.Model()
    with deepspeed.zero.GatheredParameters(list(net.parameters()), modifier_rank=0):
        net.load_state_dict(whole)
    engine = start(zero(3), "muon", net)
    train(engine, range(STEPS))
    task.assert_close(task.gathered_from_zero(net), task.one_process("muon", True))


def with_its_own_clip(_, folder):
    with pytest.raises(ConfigError, match=r"gradient_clipping = 0.1: the config's limit is 0.9"):
        start(zero(2) | {"gradient_clipping": 0.1}, "sgd")
    cfg = task.config("sgd")
    theirs = {"gradient_clipping": cfg["optimizer"].pop("max_grad_norm")}
    engine = initialize(task.model(), cfg, config=zero(2) | BATCHES | theirs)[0]
    train(engine, range(STEPS))
    task.assert_close(task.gathered_from_zero(engine.module), task.one_process("sgd", True))


def a_run_of_overflows_raises(_, folder):
    engine = start(zero(2) | BF16, "adamw", max_consecutive_skips=3)
    train(engine, [task.OVERFLOW, task.OVERFLOW, 0, *[task.OVERFLOW] * 3])
    with pytest.raises(RuntimeError, match="last 3 steps"):
        train(engine, [0])


def the_average_is_readable(deepspeed, folder):
    engine, alone = start(zero(3), "ema_adamw"), task.model()
    optimizer, scheduler = task.build(alone, "ema_adamw")
    train(engine, range(STEPS))
    task.train(alone, optimizer, scheduler, range(STEPS), task.batch, holds_schedule=True)
    (key,) = optimizer.state[alone.head.weight].keys() - {"step", "exp_avg", "exp_avg_sq"}
    average = deepspeed.utils.safe_get_full_optimizer_state(engine.module.head.weight, key)
    torch.testing.assert_close(average, optimizer.state[alone.head.weight][key])


def alone(rule, **keys):
    net = task.model()
    task.train(net, *task.build(net, rule, **keys), range(STEPS), task.batch, holds_schedule=True)
    return net.state_dict()


def offloaded_states_are_freed(_, folder):
    """On a CPU an offload moves nothing, so `to` is made to copy, as it does between devices."""
    move = torch.Tensor.to
    for stage, rule in [(1, "muon"), (2, "adamw")]:
        train(engine := start(zero(stage), rule), range(HALFWAY))
        storages = [
            StorageWeakRef(tensor.untyped_storage())
            for master, state in engine.basic_optimizer.state.items()
            for tensor in (master, *state.values())
        ]
        with mock.patch.object(torch.Tensor, "to", functools.partialmethod(move, copy=True)):
            engine.offload_states(pin_memory=False)
            assert storages
            assert all(storage.expired() for storage in storages)
            engine.reload_states()
        train(engine, range(HALFWAY, STEPS))
        task.assert_close(task.gathered_from_zero(engine.module), task.one_process(rule, True))


def a_nan_is_skipped_without_the_norm(_, folder):
    for stage in (1, 2):
        engine = start(zero(stage, compute_grad_norm=False), "adamw", max_grad_norm=0)
        train(engine, range(STEPS))
        assert (engine.basic_optimizer.skipped_steps, engine.basic_optimizer.grad_norm) == (1, None)
        task.assert_close(task.gathered_from_zero(engine.module), alone("adamw", max_grad_norm=0))


def settings_come_as_deepspeed_takes_them(_, folder):
    text = "// A comment.\n" + json.dumps(zero(2) | BATCHES)[:-1] + ",\n# Another.\n}"
    (file := folder / f"{dist.get_rank()}.json").write_text(text)
    for given in (
        {"config": file},
        {"config": base64.urlsafe_b64encode(text.encode()).decode()},
        {"args": argparse.Namespace(deepspeed_config=str(file))},
    ):
        engine = initialize(task.model(), task.config("sgd"), **given)[0]
        assert (engine.zero_optimization_stage(), engine.gradient_clipping()) == (2, task.LIMIT)
    with pytest.raises(TypeError, match="settings once"):
        initialize(task.model(), task.config("sgd"), config=file, **given)
    file.write_text('{"bf16": {}, "bf16": {}}')
    for path, message in [(file, "Duplicate keys"), ("absent.json", "no such file")]:
        with pytest.raises(ConfigError, match=message):
            initialize(task.model(), task.config("sgd"), config=path)


def other_settings_change_nothing(_, folder):
    """Each moves the weights within the partitions, or changes how gradients reach them."""
    scaled = {"prescale_gradients": True, "gradient_predivide_factor": 2.0}
    for index, (settings, tolerance) in enumerate(
        [
            ({"zero_optimization": True, "allgather_size": 200}, 1e-4),
            (zero(1, contiguous_gradients=False, reduce_scatter=False) | scaled, 1e-4),
            (zero(2, round_robin_gradients=True, parameter_alignment=True), 1e-4),
            (zero(3, offload_param={"device": "cpu"}, **OFFLOAD), 1e-4),
            (zero(2) | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 0.04),
            (zero(3) | BF16 | {"data_types": {"keep_in_fp32_modules": ["tripwire"]}}, 0.04),
            (zero(2) | BF16_MASTERS, 0.06),
        ]
    ):
        final, _ = whole_and_resumed(settings, "muon", folder / str(index))
        task.assert_close(final, task.one_process("muon", True), tolerance)


def under_sequence_parallelism(deepspeed, folder):
    """Each rank has half of every sequence, and DeepSpeed adds up their gradients."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu

    mpu.initialize_sequence_parallel(2)
    for stage in (0, 2, 3):
        settings = zero(stage) | {"train_micro_batch_size_per_gpu": task.BATCH}
        engine = initialize(task.model(), task.config("muon"), config=settings, mpu=mpu)[0]
        for batch in map(task.batch, range(STEPS)):
            halves = {key: batch[key].chunk(2, 1)[dist.get_rank()] for key in ("tokens", "labels")}
            engine.backward(engine(**batch | halves)["loss"] / 2)
            engine.step()
        expected = task.one_process("muon", holds_schedule=stage > 0)
        task.assert_close(task.gathered_from_zero(engine.module), expected)
    deepspeed.utils.groups.mpu = None


def under_pipeline_parallelism(deepspeed, folder):
    def layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 5))

    def start_stage(stage, rule, **keys):
        net = deepspeed.PipelineModule(
            list(layers()), 2, loss_fn=torch.nn.functional.mse_loss, partition_method="uniform"
        )
        cfg = task.config(rule, lr_groups=[], max_grad_norm=0.1, **keys)
        return initialize(net, cfg, config=zero(stage) | {"train_batch_size": 4})[0]

    with pytest.raises(ConfigError, match="other ranks' weights"):
        start_stage(0, "sgd")
    with pytest.raises(ConfigError, match="cannot count their depths"):
        start_stage(1, "sgd", layer_decay=0.5)
    with pytest.raises(RuntimeError, match="lamb needs whole parameters"):
        start_stage(1, "lamb")
    engine, whole = start_stage(1, "sgd", max_consecutive_skips=1), layers()
    optimizer, scheduler = task.build(whole, "sgd", lr_groups=[], max_grad_norm=0.1)
    for x in torch.randn(3, 4, 5):
        engine.train_batch(iter([(x, -x)]))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(whole(x), -x).backward()
        optimizer.step()
        scheduler.step()
    own = engine.module.state_dict()
    task.assert_close(own, {name: whole.state_dict()[name] for name in own})
    engine.train_batch(iter([(x, x * torch.inf)]))
    with pytest.raises(RuntimeError, match="last 1 step"):
        engine.module(x)


def what_cannot_work_is_refused(deepspeed, folder):
    for section in ("optimizer", "scheduler"):
        with pytest.raises(ConfigError, match=f"DeepSpeed's config.*cfg sets the {section} too"):
            start(zero(2) | {section: {"type": "AdamW"}}, "muon")
    for rule in task.FACTORED:
        with pytest.raises(ConfigError, match=f"(?s){rule}.*FSDP2"):
            start(zero(1), rule)
    with pytest.raises(ConfigError, match="a loss scale that it never applied"):
        start(zero(0) | FP16, "adamw")
    with pytest.raises(ConfigError, match="before it unscales them"):
        start(zero(2) | {"torch_autocast": {"enabled": True, "dtype": "float16"}}, "adamw")
    with pytest.raises(ConfigError, match="a universal checkpoint drops"):
        start(zero(2) | {"checkpoint": {"load_universal": True}}, "adamw")
    with pytest.raises(ConfigError, match="MoE layers"):
        start(zero(2), "adamw", deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), 2, ep_size=2))
    newer = {"state_dtype": "int8", "skip_spikes": {}, "weight_average": {}, "track_stats": True}
    newer["lr_groups"] = [{"name": "late", "roles": ["head"], "start_step": 1}]
    for key, value in newer.items():
        with pytest.raises(ConfigError, match=f"{key}.*DeepSpeed.*FSDP2"):
            start(zero(1), "adamw", **{key: value})
    with pytest.raises(ConfigError, match="might take DeepSpeed"):
        start(zero(1), "torch.optim.RMSprop")
    for key, settings in {
        "offload_optimizer.device": zero(3, offload_optimizer={"device": "nvme"}),
        "reflow": zero(3, reflow={}, **OFFLOAD),
        "offload_opt_states": {"compile": {"deepcompile": True, "offload_opt_states": True}},
        "fp16_master": zero(2) | {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}},
        "bf16_master": zero(2, **OFFLOAD) | BF16_MASTERS,
    }.items():
        with pytest.raises(ConfigError, match=f"{key}.*only with DeepSpeed's own Adam"):
            start(settings, "adamw")
    for message, settings in {
        "elastic checkpoint drops": zero(2, elastic_checkpoint=True),
        "max_grad_norm = 0.9 needs the gradient norm": zero(2, compute_grad_norm=False),
        "AutoEP": zero(2) | {"expert_parallel": {"enabled": True}},
        "other ranks' weights": BF16 | {"tensor_parallel": {"autotp_size": 2}},
    }.items():
        with pytest.raises(ConfigError, match=message):
            start(settings, "adamw")


def a_resume_follows_resume_settings(_, folder):
    edited = task.config("sgd", max_grad_norm=0.1, learning_rate=0.6)
    edited["scheduler"]["num_training_steps"] = 60
    for stage, holds in itertools.product((2, 3), ("checkpoint", "config", "auto")):
        edited["optimizer"]["resume_settings"] = holds
        train(saved := start(zero(stage), "sgd"), [0, 2])
        saved.save_checkpoint(folder / str(stage))
        engine = initialize(task.model(), edited, config=zero(stage) | BATCHES)[0]
        alone = task.model()
        parts = task.build(alone, "sgd")
        task.train(alone, *parts, [0, 2], task.batch)
        optimizer = build_optimizer(alone, edited)
        scheduler = build_scheduler(optimizer, edited)
        engine.load_checkpoint(folder / str(stage))
        optimizer.load_state_dict(parts[0].state_dict())
        scheduler.load_state_dict(parts[1].state_dict())
        train(engine, [3])
        task.train(alone, optimizer, scheduler, [3], task.batch)
        rate = engine.basic_optimizer.param_groups[0]["initial_lr"]
        assert rate == (0.3 if holds == "checkpoint" else 0.6)
        task.assert_close(task.gathered_from_zero(engine.module), alone.state_dict())


def another_optimizers_checkpoint_is_refused(_, folder):
    train(engine := start(zero(2), "adamw"), [0])
    engine.save_checkpoint(folder)
    with pytest.raises(CheckpointError, match="written by another optimizer"):
        start(zero(2), "lion").load_checkpoint(folder)


def moved_internals_are_refused(deepspeed, folder):
    real = deepspeed.initialize

    def changed(change, **keys):
        parts = real(**keys)
        change(parts[1])
        return parts

    for stage, change in [
        (2, lambda zero: delattr(zero, "bit16_groups_flat")),
        (2, lambda zero: zero.single_partition_of_fp32_groups[0].data.neg_()),
        (3, lambda zero: zero.fp16_groups[0].reverse()),
    ]:
        with (
            mock.patch.object(deepspeed, "initialize", functools.partial(changed, change)),
            pytest.raises(RuntimeError, match=r"does not lay out its partitions.*muon cannot"),
        ):
            start(zero(stage), "muon")


def an_ordinary_optimizer_is_refused(deepspeed, folder):
    for stage in (1, 2, 3):
        net = task.model()
        config = zero(stage) | BATCHES | {"zero_allow_untested_optimizer": True}
        optimizer, _ = task.build(net, "muon")
        with pytest.raises((RuntimeError, ValueError), match=r"deepspeed\.initialize"):
            train(deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0], [0])


@pytest.mark.parametrize(
    "scenarios",
    [
        (
            made_in_shards,
            with_its_own_clip,
            a_run_of_overflows_raises,
            the_average_is_readable,
            a_resume_follows_resume_settings,
        ),
        (what_cannot_work_is_refused, another_optimizers_checkpoint_is_refused),
        (moved_internals_are_refused, an_ordinary_optimizer_is_refused),
        (
            offloaded_states_are_freed,
            a_nan_is_skipped_without_the_norm,
            settings_come_as_deepspeed_takes_them,
            other_settings_change_nothing,
            under_sequence_parallelism,
            under_pipeline_parallelism,  # Last, since DeepSpeed keeps its process groups.
        ),
    ],
    ids=["uses", "bad configs", "bad engines", "its settings"],
)
def test_scenarios(scenarios, tmp_path):
    world.run(2, check, scenarios, tmp_path)


def check(scenarios, folder):
    deepspeed = task.import_deepspeed()
    for scenario in scenarios:
        scenario(deepspeed, folder)
