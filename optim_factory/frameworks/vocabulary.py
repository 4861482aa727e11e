"""Tells from a key's name whether it is about the optimizer or the schedule."""

from __future__ import annotations

import functools
import re

from optim_factory.config.tree import KeyPath
from optim_factory.errors import folded


def _any_word(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(alternatives)})\b")


# These mean the optimizer in whichever section they stand.
_PLAIN = _any_word(
    r"lrs?|(learn|learning|peak|base|initial|final) ?rates?|^rate$|weight ?decay|wd",
    r"grad\w* (clip\w*|norm)|clip\w* (grad\w*|norm)|muon",
)
# Other parts of a training run use these words too.
_LIKELY = _any_word(
    r"decay\w*|warm ?(up|down)|cool ?down|sched\w*|momentum|nesterov|betas|beta ?[12]",
    r"ema|swa|avg|averag\w+|optim|optimi[sz]ers?|adamw?|mup|quant states",
)
_CLIP = _any_word("clip|clipping")

# Keys that log, save or check a setting, and do not change it.
_HANDLING = _any_word(
    "log|logging|print|monitor|tensorboard|wandb|check",
    "load|save|ckpt|checkpoint|override|async|foreach",
)
_OTHER_SUBJECTS = _any_word(
    # Sharding, offloading and communication.
    r"offload\w*|distrib\w*|dist|swap|virtual|overlap|cpu|shard\w*|zero|ddp|fsdp2?|parallel",
    "collective|comm|nccl|graphs?|copy|dummy|fusion|pipeline|schedules method",
    # Other things that warm up, decay or have a schedule.
    r"profil\w+|tools|jit|compile|ft|data\w*|packing|tokens|env|eval|inference|vllm|sglang",
    "noise|diffusion|flow|timesteps?|sampler|sampling|beta schedule|vae|dino|bn|router|pool(ing)?",
    "rl|grpo|ppo|reward|kl|entropy|adv|advantages?|loss|turn|chord|rlsd|fipo|teacher|student",
    "adalora|galore",
)
# "Clip" also means the CLIP model, a video clip, and PPO's clipping of a ratio.
_OTHER_CLIPS = _any_word(
    r"model|encoder|vision|text|image|path|skip|score|video|audio|frames?|len(gth)?|duration",
    "ratio|range|sample|actions?|qkv|logits?|low|high",
)
_NOISE_KEYS = {"beta_start", "beta_end", "beta_schedule", "num_train_timesteps", "prediction_type"}


def speaks_of_optimizer(path: KeyPath) -> bool:
    """Whether the last key sounds like a setting of the optimizer, the schedule or clipping."""
    name, whole = _words(path[-1]), " , ".join(map(_words, path))
    if _HANDLING.search(name):
        return False
    if _PLAIN.search(name):
        return True
    if _OTHER_SUBJECTS.search(whole):
        return False
    return bool(_LIKELY.search(name) or (_CLIP.search(name) and not _OTHER_CLIPS.search(whole)))


def is_noise_schedule(section: object) -> bool:
    """Whether a section, most often called `scheduler`, is a diffusion model's."""
    keys = section.keys() if isinstance(section, dict) else set()
    return bool(keys & _NOISE_KEYS) and not any(_PLAIN.search(_words(key)) for key in keys)


@functools.lru_cache(maxsize=1024)
def _words(key: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key[:200])
    return " ".join(re.findall(r"[a-z0-9]+", folded(spaced)))
