"""Depths and heads of models with several stacks: towers, U-Nets, frozen copies and stages."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from optim_factory import AdamWConfig, ConfigError, LRGroupConfig
from optim_factory.plan import make_plan
from tests.plan.architectures import model_class
from tests.plan.toys import (
    Block,
    Residual,
    Tiny,
    UNet,
    VisionLanguage,
    adamw_plan,
    bag,
    bare,
    depths,
    linears,
    muon_plan,
    stack,
    where,
)
from tests.versions import needs


def frozen(module):
    return copy.deepcopy(module).requires_grad_(False)


def rates(plan):
    return {name: param.lr for name, param in plan.params.items()}


def on_meta(class_name):
    cls = model_class(class_name)
    with torch.device("meta"):
        return cls(cls.config_class())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1), (1, 2, 0)])
@pytest.mark.parametrize("projector", ["projector", "proj", "mlp1"])
def test_a_projector_lies_between_the_tower_and_the_language_model(order, projector):
    parts = list(VisionLanguage().children())
    names = ["vision", projector, "language_model"]
    model = bag(**{names[place]: parts[place] for place in order})
    tower = [f"vision.{part}" for part in ("patch_embed", "blocks.0", "blocks.1", "norm")]
    language = [f"language_model.{part}" for part in ("embed", "blocks.0", "norm", "head")]
    assert depths(model, *tower, projector, *language) == [6, 5, 4, 3, 3, 3, 2, 0, 0]


@needs("transformers", "5", "these models' default configs")
@pytest.mark.parametrize(
    ("name", "tower", "projector"),
    [
        ("Qwen2_5_VL", "visual.blocks", "merger"),
        ("Qwen3VL", "visual.blocks", "merger"),
        ("Llava", "vision_tower.encoder", "projector"),
        ("Mllama", "transformer.layers", "projector"),
        ("Idefics2", "vision_model.encoder", "connector"),
    ],
)
def test_the_projectors_of_real_models(name, tower, projector):
    plan = adamw_plan(on_meta(f"{name}ForConditionalGeneration"), layer_decay=0.99)

    def of(*parts):
        return {p.depth for n, p in plan.params.items() if any(part in n for part in parts)}

    (between,) = of(projector)
    assert min(of(tower)) - 1 == between == max(of("language_model.layers", "text_model.lay")) + 1
    assert len(where(plan, guessed=True)) < 5
    assert len(plan.notes) == 1


@needs("transformers", "5", "Gemma 3n")
def test_gemma3ns_input_projections_lie_with_its_embeddings():
    inputs = ["embed_tokens", "per_layer_model_projection", "per_layer_projection_norm"]
    names = [*inputs, "altup_projections", "altup_unembed_projections"]
    found = depths(on_meta("Gemma3nForCausalLM"), *(f"model.{name}" for name in names))
    assert found == [36, 36, 36, 36, 0]


def test_pixarts_conditioning_comes_before_its_blocks():
    model = bag(
        transformer_blocks=stack(2),
        proj_out=nn.Linear(8, 3),
        adaln_single=bag(emb=nn.Linear(4, 8), linear=nn.Linear(8, 48)),
        caption_projection=nn.Sequential(*linears(16, 8, 8)),
    )
    assert depths(model, "adaln_single", "caption_projection", "proj_out") == [3, 3, 0]


def test_a_unet_runs_down_through_its_middle_and_up_to_a_head():
    model = UNet()
    names = ["conv_in", "down_blocks.1", "mid_block", "up_blocks.0", "conv_norm_out", "conv_out"]
    assert depths(model, *names) == [6, 4, 3, 2, 0, 0]
    matrices = {name for name, param in model.named_parameters() if param.ndim > 1}
    assert matrices - where(muon_plan(model), algorithm="muon") == {"conv_out.weight"}
    model.mid_block = Residual()
    assert depths(model, "down_blocks.1", "mid_block", "up_blocks.0") == [3, 3, 2]


def test_stack_order_replaces_the_guess():
    model = bag(
        embed=nn.Embedding(11, 8),
        late=stack(2),
        early=stack(1),
        bridge=nn.Linear(8, 8),
        norm=nn.LayerNorm(8),
    )
    names = ["embed", "early", "bridge", "late.0", "late.1", "norm"]
    assert depths(model, *names) == [4, 1, 0, 3, 2, 0]
    order = ["early", "bridge", "late"]
    assert depths(model, *names, stack_order=order) == [5, 4, 3, 2, 1, 0]
    assert not adamw_plan(model, layer_decay=0.5, stack_order=order).notes
    (note,) = adamw_plan(model, layer_decay=0.5, stack_order=["late"]).notes
    assert "stack_order leaves out early" in note


def test_stack_order_may_name_a_projector_or_pass_over_it():
    names = ["vision.blocks.1", "projector", "language_model.blocks.0"]
    order = ["vision", "projector", "language_model"]
    assert depths(VisionLanguage(), *names, stack_order=order) == [4, 3, 2]
    assert depths(VisionLanguage(), *names, stack_order=order[::2]) == [3, 3, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stack_order": ["down", "upp"]}, r"\[1\] = 'upp': matches no stack.* down_blocks, up_b"),
        ({"stack_order": [".*_blocks", "up"]}, "only what earlier entries took"),
        ({"stack_order": ["down"], "layer_decay": None}, "only layer_decay reads it"),
    ],
)
def test_a_stack_order_without_effect_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        adamw_plan(UNet(), **{"layer_decay": 0.5, **keys})


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("teacher", lambda model: stack(5)),
        ("ema_blocks", lambda model: model.blocks),
        ("other", lambda model: model.blocks),
        ("average", AveragedModel),
        ("reference", lambda model: model),
    ],
)
@pytest.mark.parametrize("include_frozen", [False, True])
def test_a_frozen_copy_changes_no_rate(name, make, include_frozen):
    model = Tiny(depth=3)
    model.blocks[0].requires_grad_(False)
    config = AdamWConfig(layer_decay=0.5)
    alone = rates(make_plan(model, config, include_frozen=include_frozen))
    setattr(model, name, frozen(make(model)))
    plan = make_plan(model, config, include_frozen=include_frozen)
    assert {key: lr for key, lr in rates(plan).items() if not key.startswith(name)} == alone
    assert plan.notes[0].startswith(f"guess: {name}")


def test_a_teacher_may_come_first_and_need_hold_no_stack():
    student = nn.Sequential(*linears(5, 8, 8, 3))
    model = bag(teacher=frozen(student), student=student)
    assert depths(model, "student.0", "student.1", "student.2") == [2, 1, 0]


@pytest.mark.parametrize(
    ("names", "still", "expected"),
    [
        (("first", "second"), 0, [5, 2]),
        (("stage1", "stage2"), 1, [5, 4]),
        (("encoder", "decoder"), 1, [5, 4]),
    ],
)
def test_a_stack_that_is_merely_frozen_counts(names, still, expected):
    model = bag(embed=nn.Embedding(11, 8), **{name: stack(2) for name in names})
    getattr(model, names[still]).requires_grad_(False)
    assert depths(model, "embed", f"{names[1 - still]}.0") == expected


def test_a_probe_on_a_frozen_teacher_has_a_plan():
    assert depths(bag(teacher=frozen(stack(2)), head=nn.Linear(8, 3)), "head") == [0]


def test_stack_order_says_that_a_frozen_stack_is_no_copy():
    model = bag(a=stack(2), b=frozen(stack(2)))
    assert depths(model, "a.1") == [1]
    assert depths(model, "a.1", stack_order=["a", "b"]) == [3]


def test_a_plan_with_the_frozen_has_what_train_action_expert_only_leaves_out():
    model = Tiny()
    model.teacher = copy.deepcopy(model.blocks)
    groups = [LRGroupConfig("top", 2.0, match=r"blocks\.1")]
    config = AdamWConfig(layer_decay=0.5, lr_groups=groups, train_action_expert_only=True)
    first, whole = (
        make_plan(model, config),
        make_plan(model, config, strict=False, include_frozen=True),
    )
    assert set(rates(first).values()) == {1.0}
    assert rates(first).items() < rates(whole).items()
    assert (whole.params["embed.weight"].group, whole.frozen) == ("base", ())


class ColumnParallel(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.weight = bare(outputs, 8)


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (bag(layers=nn.ModuleDict({"6": Block()}), last=ColumnParallel(50)), "last"),
        (bag(layers=stack(2), norm=nn.RMSNorm(8), output=ColumnParallel(24)), "output"),
        (nn.Sequential(Block(), nn.RMSNorm(8), ColumnParallel(50)), "2"),
        (nn.ModuleList([Block(), Block(), ColumnParallel(50)]), "2"),
    ],
)
def test_a_last_stages_head_of_an_unknown_class_goes_to_adamw(model, head):
    plan = muon_plan(model, layer_decay=0.5)
    assert {n for n in where(plan, algorithm="adamw") if len(plan.params[n].shape) > 1} == {
        f"{head}.weight"
    }
    assert min(p.depth for p in plan.params.values() if p.matrix) == 1


def test_a_middle_stages_last_layer_of_an_unknown_class_stays_with_muon():
    plan = muon_plan(bag(layers=stack(2), last=ColumnParallel(8)))
    assert plan.params["last.weight"].algorithm == "muon"


def test_a_norm_that_the_trainer_leaves_decayed_is_noted():
    model = bag(norm1=nn.RMSNorm(8), norm=nn.RMSNorm(8), ln=nn.LayerNorm(8))
    plan = adamw_plan(model, no_decay_norms_and_biases=True)
    assert where(plan, weight_decay=0.1) == {"norm1.weight"}
    assert "does not exempt" in plan.params["norm1.weight"].reason
    assert plan.notes[0].endswith("(see no_decay_1d): norm1.weight")
    assert not adamw_plan(model, no_decay_norms_and_biases=True, no_decay_1d=True).notes
