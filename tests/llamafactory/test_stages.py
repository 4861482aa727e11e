"""The real LLaMA-Factory on a tiny model. Run `make test-llamafactory`."""

import contextlib
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from typer.testing import CliRunner

from optim_factory.cli.app import app
from optim_factory.integrations import llamafactory
from optim_factory.optimizer.optimizer import RuleOptimizer
from tests.distributed import world
from tests.stacks import task

pytestmark = [
    pytest.mark.llamafactory,
    pytest.mark.skipif(not importlib.util.find_spec("llamafactory"), reason="needs LLaMA-Factory"),
]

WORDS = [f"w{index}" for index in range(24)]
STEPS, LIMIT = 4, 0.05
DATASETS = {"sft": "chat", "pt": "text", "rm": "pairs", "dpo": "pairs", "kto": "votes"}
MUON = {"optimizer": {"optimizer_type": "muon", "learning_rate": 0.02, "ns_dtype": "float64"}}


def make_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def make_data(folder):
    """All rows are equally long, so that a mean over ranks is the mean over tokens."""
    generator = torch.Generator().manual_seed(0)

    def text():
        return " ".join(WORDS[i] for i in torch.randint(len(WORDS), (5,), generator=generator))

    columns = {
        "chat": ["prompt", "response"],
        "text": ["prompt"],
        "pairs": ["prompt", "chosen", "rejected"],
        "votes": ["prompt", "response", "kto_tag"],
    }
    folder.mkdir()
    info = {}
    for name, keys in columns.items():
        rows = [{k: bool(row % 2) if k == "kto_tag" else text() for k in keys} for row in range(64)]
        (folder / f"{name}.json").write_text(json.dumps(rows))
        info[name] = {
            "file_name": f"{name}.json",
            "ranking": name == "pairs",
            "columns": {key: key for key in keys},
        }
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    make_model(folder / "model")
    make_data(folder / "data")
    return {
        "model_name_or_path": str(folder / "model"),
        "dataset_dir": str(folder / "data"),
        "cache_dir": str(folder / "cache"),
        "dataset": "chat",
        "template": "empty",
        "cutoff_len": 16,
        "do_train": True,
        "finetuning_type": "full",
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
        "save_steps": 2,
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,  # Large enough for the gradient's scale, and so the clip, to show.
        "max_grad_norm": LIMIT,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
    }


@pytest.fixture(autouse=True)
def files(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("theirs.yaml").write_text(yaml.safe_dump(arguments))
    Path("muon.yaml").write_text(yaml.safe_dump(MUON))


class Run(NamedTuple):
    weights: dict
    logs: list

    @classmethod
    def read(cls, folder):
        from safetensors.torch import load_file
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        weights = {}
        for path in Path(folder).glob("*.safetensors"):
            weights |= load_file(path)
        if (shards := Path(folder, f"checkpoint-{STEPS}", "pytorch_model_fsdp_0")).exists():
            dcp_to_torch_save(shards, whole := Path(folder, "whole.pt"))
            weights = torch.load(whole)["model"]
        history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
        logs = [entry for entry in history if "loss" in entry]
        assert weights
        assert len(logs) == STEPS
        return cls(weights, logs)

    def column(self, key):
        return [entry[key] for entry in self.logs]

    def assert_equals(self, other, tolerance=2e-6):
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=tolerance)
        assert self.column("learning_rate") == pytest.approx(other.column("learning_rate"))
        assert self.column("grad_norm") == pytest.approx(other.column("grad_norm"), rel=1e-4)
        assert self.column("loss") == pytest.approx(other.column("loss"), abs=2e-4)


def forget_the_last_run():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def stock(*overrides):
    """Through the entry point of llamafactory-cli."""
    forget_the_last_run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["lmf", "train", "theirs.yaml", "output_dir=stock", *overrides])
        importlib.import_module("llamafactory.cli").main()
    return Run.read("stock")


def command(*words):
    forget_the_last_run()
    words = ["llamafactory", "train", "theirs.yaml", *words]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def ours(*words, folder="ours"):
    result = command(*words, f"output_dir={folder}")
    assert result.exit_code == 0, result.stderr
    return Run.read(folder)


def stage(name):
    return f"stage={name}", f"dataset={DATASETS[name]}"


@pytest.fixture
def stepped():
    """Each of our optimizers' steps: the optimizer, and the norm of the gradients that it got."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    steps = []

    def record(optimizer, *_):
        if isinstance(optimizer, RuleOptimizer):
            params = [param for group in optimizer.param_groups for param in group["params"]]
            grads = [param.grad.flatten() for param in params if param.grad is not None]
            steps.append((optimizer, torch.cat(grads).norm().item()))

    with register_optimizer_step_pre_hook(record):
        yield steps


@pytest.mark.parametrize("name", DATASETS)
def test_each_stage_matches_the_stock_run_and_clips_once(name, stepped):
    run = ours(*stage(name))
    run.assert_equals(stock(*stage(name)))
    norms = [norm for _, norm in stepped]  # The stock run, which came second, added none.
    assert norms == pytest.approx(run.column("grad_norm"), rel=1e-4)
    assert min(norms) > 1.1 * LIMIT


@pytest.mark.parametrize(
    "overrides",
    [
        ["finetuning_type=lora", "loraplus_lr_ratio=4", "weight_decay=0"],
        ["finetuning_type=freeze", "freeze_trainable_layers=1", "lr_scheduler_type=linear"],
        ["lr_scheduler_type=warmup_stable_decay"],
    ],
    ids=["lora+", "freeze", "wsd"],
)
def test_its_own_settings_hold(overrides, stepped):
    ours(*overrides).assert_equals(stock(*overrides))
    assert len(stepped) == STEPS


@pytest.mark.parametrize("name", DATASETS)
def test_muon_from_our_file_runs_in_each_stage(name, stepped, arguments):
    from safetensors.torch import load_file

    one_update = "max_steps=1", "warmup_steps=0", "weight_decay=0", "output_dir=ours"
    assert command("muon.yaml", *stage(name), *one_update).exit_code == 0
    ((optimizer, _),) = stepped
    assert sum(optimizer.kernels["orthogonalize"].values()) == 7
    key = "model.layers.0.mlp.up_proj.weight"
    before = load_file(Path(arguments["model_name_or_path"], "model.safetensors"))[key]
    update = (before - load_file("ours/model.safetensors")[key]) / (0.02 * 0.2 * 32**0.5)
    assert torch.linalg.svdvals(update)[:4].tolist() == pytest.approx([1] * 4, abs=0.15)


def test_our_overrides_win_and_theirs_reach_it():
    schedule = "scheduler.scheduler_type=constant", "scheduler.num_warmup_steps=0"
    rates = "optimizer.learning_rate=0.003", "learning_rate=0.5"
    run = ours("muon.yaml", *schedule, *rates, folder="a folder")
    assert run.column("learning_rate") == pytest.approx([0.003] * STEPS)


@pytest.mark.parametrize("finetuning_type", ["full", "lora"])
def test_it_resumes_from_its_own_checkpoint(finetuning_type, stepped):
    words = "muon.yaml", f"finetuning_type={finetuning_type}"
    whole = ours(*words)
    resumed = ours(*words, "resume_from_checkpoint=ours/checkpoint-2", folder="resumed")
    resumed.assert_equals(whole, tolerance=0)
    assert len(stepped) == STEPS + 2


def test_it_resumes_a_stock_run(stepped):
    whole = stock()
    ours("resume_from_checkpoint=stock/checkpoint-2").assert_equals(whole)
    assert len(stepped) == 2


def test_an_override_may_be_longer_than_a_file_name():
    result = command(f"run_name={'x' * 300}", "stage=ppo")
    assert "its loop is not the Trainer's" in result.stderr


def test_a_pattern_that_matches_nothing_is_a_message():
    result = command("optimizer.no_decay_params=[nothing]", "output_dir=ours")
    assert result.exit_code == 1
    assert "error: override 'optimizer.no_decay_params=[nothing]'" in result.stderr


def test_dpo_does_not_silence_our_warnings():
    job = llamafactory.load_job("theirs.yaml", overrides=[*stage("dpo"), "output_dir=ours"])
    forget_the_last_run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llamafactory.train(job)
        warnings.warn("heard", stacklevel=1)
    assert str(caught[-1].message) == "heard"


def test_a_trainer_that_has_moved_stops_the_run(monkeypatch):
    workflow = importlib.import_module("llamafactory.train.sft.workflow")
    moved = type("Moved", (workflow.CustomSeq2SeqTrainer,), {})
    monkeypatch.setattr(workflow, "CustomSeq2SeqTrainer", moved)
    result = command("muon.yaml", "output_dir=ours")
    assert result.exit_code == 1
    assert "does not train through" in result.stderr
    assert not list(Path("ours").glob("checkpoint-*"))


def test_several_devices_get_one_rank_each(monkeypatch):
    assert llamafactory.torchrun_options() is None
    monkeypatch.setattr("llamafactory.extras.misc.get_device_count", lambda: 8)
    for name, value in {"NNODES": "2", "NODE_RANK": "1", "MASTER_PORT": "1234"}.items():
        monkeypatch.setenv(name, value)
    from torch.distributed.run import parse_args

    static = parse_args([*llamafactory.torchrun_options(), "script"])
    assert (static.nnodes, static.node_rank, static.nproc_per_node) == ("2", 1, "8")
    assert (static.master_addr, static.master_port) == ("127.0.0.1", 1234)
    for name, value in {"RDZV_ID": "job", "MIN_NNODES": "1", "MAX_NNODES": "3"}.items():
        monkeypatch.setenv(name, value)
    elastic = parse_args([*llamafactory.torchrun_options(), "script"])
    assert (elastic.nnodes, elastic.rdzv_id, elastic.rdzv_endpoint) == (
        "1:3",
        "job",
        "127.0.0.1:1234",
    )
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert llamafactory.torchrun_options() is None


def launch(*words):
    """Stops the launcher and its ranks if they hang."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "GLOO_SOCKET_IFNAME": loopback}
    variables["ACCELERATE_TORCH_DEVICE"] = "cpu"  # The Trainer cannot load onto its own `cpu:0`.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *words], env=os.environ | variables, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=150)
        finally:
            process.send_signal(signal.SIGTERM)  # torchrun passes it on.
    assert process.returncode == 0, output[-6000:]


def test_two_ranks_equal_one_process_and_resume():
    """First it starts its own ranks; then the user's torchrun does, and no rank starts more."""
    from llamafactory.extras.misc import find_available_port

    words = ["muon.yaml", "optimizer.betas=[0.8, 0.9]"]
    alone = ours(*words)
    train = ["-m", "optim_factory.cli", "llamafactory", "train", "theirs.yaml", *words]
    train += ["ddp_backend=gloo", "per_device_train_batch_size=2"]
    launch(*train, "output_dir=ranks")
    assert Path("ranks/checkpoint-2/rng_state_1.pth").exists()
    Run.read("ranks").assert_equals(alone, tolerance=1e-5)

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_available_port()}")
    launch(*torchrun, *train, "resume_from_checkpoint=ranks/checkpoint-2", "output_dir=resumed")
    Run.read("resumed").assert_equals(Run.read("ranks"), tolerance=0)


def sharded(stack):
    """LLaMA-Factory's arguments. By default FSDP1 saves whole weights, and FSDP2 shards."""
    if stack.startswith("fsdp"):
        config = {"version": int(stack[-1]), "sync_module_states": False}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    settings = task.zero(int(stack[-1]), stage3_gather_16bit_weights_on_model_save=True)
    keys = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    file = Path(f"{stack}-{dist.get_rank()}.json")
    file.write_text(json.dumps(settings | dict.fromkeys(keys, "auto")))
    return {"deepspeed": str(file)}


def reduce_scatter(output, input, op=dist.ReduceOp.SUM, *, real=dist.reduce_scatter_tensor, **keys):
    """On torch 2.7.1, gloo gives the sum where FSDP2 asks for the mean."""
    return real(output, input / 2 if op == dist.ReduceOp.AVG else input, **keys)


@contextlib.contextmanager
def on_this_rank(stack):
    """Yields the arguments for one run."""
    from tests.stacks import trainers

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    task.import_deepspeed()
    words = ["ddp_backend=gloo", "per_device_train_batch_size=2"]
    with (
        trainers.as_on_an_accelerator(),
        mock.patch.object(dist, "destroy_process_group"),  # The next run needs it.
        mock.patch.object(dist, "reduce_scatter_tensor", reduce_scatter),
        mock.patch.dict(os.environ),
    ):
        yield words + [f"{key}={json.dumps(value)}" for key, value in sharded(stack).items()]
    dist.barrier()


def train_sharded(cases):
    for stack, words in cases.items():
        resume = f"resume_from_checkpoint={stack}/checkpoint-2"
        for more in ([f"output_dir={stack}"], [f"output_dir={stack}-resumed", resume]):
            with on_this_rank(stack) as arguments:
                result = command(*words, *arguments, *more)
            assert result.exit_code == 0, result.stderr


def resume_its_own_shards():
    with on_this_rank("fsdp2") as arguments:
        forget_the_last_run()
        words = ["lmf", "theirs.yaml", "output_dir=stock", *arguments]
        with mock.patch.object(sys, "argv", words):
            importlib.import_module("llamafactory.train.tuner").run_exp()
    with on_this_rank("fsdp2") as arguments:
        result = command(*arguments, "output_dir=ours", "resume_from_checkpoint=stock/checkpoint-2")
    assert result.exit_code == 0, result.stderr


def test_the_fsdp2_shards_of_its_own_adamw_resume():
    world.run(2, resume_its_own_shards)
    torch.testing.assert_close(Run.read("ours").weights, Run.read("stock").weights)


def test_fsdp_and_deepspeed_equal_one_process_and_resume():
    full, lora = ["muon.yaml"], ["muon.yaml", "finetuning_type=lora"]
    cases = {"fsdp1": full, "fsdp2": full, "zero2": lora, "zero3": full}
    alone = {"full": ours(*full, folder="full"), "lora": ours(*lora, folder="lora")}
    world.run(2, train_sharded, cases)
    for stack, words in cases.items():
        Run.read(stack).assert_equals(alone["lora" if words is lora else "full"], tolerance=1e-5)
        Run.read(f"{stack}-resumed").assert_equals(Run.read(stack), tolerance=0)
