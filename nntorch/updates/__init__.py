"""What happens to the gradients: an update of each weight inside the plan, or `.grad` and the optimizer's own step."""

from nntorch.updates.rules import AdamRule, Rule, SgdRule, rule_for

__all__ = ["AdamRule", "Rule", "SgdRule", "rule_for"]
