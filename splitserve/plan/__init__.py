"""`splitserve plan`: a layout's handoffs and memory, from a model's config alone."""

from splitserve.plan.report import describe_handoff
from splitserve.plan.settings import PlanSettings

__all__ = ["PlanSettings", "describe_handoff"]
