"""Model + config -> Plan: what each parameter gets, and why. No tensor maths happens here."""

from optim_factory.plan.apply import freeze, group_alike, param_groups
from optim_factory.plan.planner import make_plan
from optim_factory.plan.records import MatrixView, ParamPlan, RankLoad
from optim_factory.plan.structure.outline import matrix_views
from optim_factory.plan.structure.tree import canonical_name, named_parameters
from optim_factory.plan.table import Plan

__all__ = [
    "MatrixView",
    "ParamPlan",
    "Plan",
    "RankLoad",
    "canonical_name",
    "freeze",
    "group_alike",
    "make_plan",
    "matrix_views",
    "named_parameters",
    "param_groups",
]
