"""Staged groups, spike skipping, averaging and stats give on several ranks what they do on one."""

import pytest
import torch
import torch.distributed as dist

from optim_factory import AdamW, build_optimizer, build_scheduler
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, config, net, through_dcp
from tests.versions import needs

FSDP2_BACKWARD = needs("torch", "2.7", "a backward pass through nested FSDP2 on a CPU")
TOWER = {"name": "tower", "match": "up|conv", "lr_scale": 0.1, "start_step": 3}
OPTIONS = {
    "lr_groups": [{**TOWER, "scheduler": {"scheduler_type": "linear", "num_warmup_steps": 2}}],
    "weight_average": {"decay": 0.8},
    "skip_spikes": {"window": 4, "sigma": 30},
    "track_stats": True,
}


def measured(layout, rule):
    keys = OPTIONS | ({"clip_scope": "algorithm"} if "muon" in rule else {})
    model, optimizer = zoo.start(layout, rule, **keys)
    for step in range(8):
        zoo.set_gradients(model, step)
        if step == 6:
            next(model.parameters()).grad.mul_(1000)
        optimizer.step()
    with optimizer.ema_weights():
        average = zoo.weights(model)
    return zoo.weights(model), average, optimizer.skipped_steps, optimizer.stats()


def measured_in_turn(cases):
    return [measured(*case) for case in cases]


@pytest.mark.parametrize(
    ("size", "layouts"), [(3, ["ddp", "fsdp2", "tp"]), (4, ["hsdp", "fsdp2 over tp"])]
)
def test_weights_averages_skips_and_stats_are_those_of_one_process(size, layouts):
    cases = [(layout, rule) for layout in layouts for rule in ("muon", "lamb", "normuon")]
    cases.append((layouts[0], "torch.optim.AdamW"))
    expected = {rule: measured(None, rule) for rule in {rule for _, rule in cases}}
    for results in world.run(size, measured_in_turn, cases):
        for (_, rule), result in zip(cases, results, strict=True):
            assert result[2] == 1
            torch.testing.assert_close(result, expected[rule], rtol=1e-4, atol=1e-5)


def staged_run(layout, folder, stop):
    """With real backward passes, so that the wrapper's own hooks run."""
    tower = {**OPTIONS["lr_groups"][0], "match": "up"}
    section = config("muon", lr_groups=[tower])
    cfg = {"optimizer": section, "scheduler": {"num_training_steps": 8}}

    def start():
        model = zoo.LAYOUTS[layout](net()) if layout else net()
        optimizer = build_optimizer(model, cfg)
        return model, optimizer, build_scheduler(optimizer, cfg)

    model, optimizer, scheduler = start()
    for step in range(6):
        if step == stop:
            twin, resumed, its_scheduler = start()
            twin.load_state_dict(model.state_dict())
            through_dcp(folder / f"{layout}{stop}", (model, optimizer), (twin, resumed))
            its_scheduler.load_state_dict(scheduler.state_dict())
            model, optimizer, scheduler = twin, resumed, its_scheduler
        tokens = torch.arange(11)
        torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step == 2:
            assert_same_bits(zoo.weights(model)["up.weight"], net().up.weight.detach())
    return zoo.weights(model)


def staged_runs(layout, folder):
    return [staged_run(layout, folder, stop) for stop in (None, 2, 3, 4)]


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp2", marks=FSDP2_BACKWARD)])
def test_a_group_thaws_without_rewrapping_and_resumes_around_the_thaw(tmp_path, layout):
    alone = staged_run(None, tmp_path, None)
    for whole, *resumed in world.run(2, staged_runs, layout, tmp_path):
        torch.testing.assert_close(whole, alone, rtol=0, atol=1e-5)
        assert_same_bits(resumed, [whole] * 3)
    assert not torch.equal(alone["up.weight"], net().up.weight)


def skips_of_a_stage():
    """The second stage thaws a parameter, and later has a spike."""
    params = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = AdamW(params[:1], skip_spikes={"window": 4}, norm_group=dist.group.WORLD)
    is_second, skips = dist.get_rank() == 1, []
    for step in range(8):
        if step == 4 and is_second:
            optimizer.add_param_group({"params": params[1:]})
        params[0].grad = torch.ones(3)
        params[1].grad = torch.full((3,), 1000.0 if step == 7 else 10.0)
        optimizer.step()
        skips.append(optimizer.skipped_steps)
    return skips


def test_pipeline_stages_share_the_window_and_its_reset():
    assert world.run(2, skips_of_a_stage) == [[0] * 7 + [1]] * 2
