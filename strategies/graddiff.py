"""Gradient difference (Liu et al., 2022)."""

from strategies.core.forget_and_retain import ForgetAndRetain, ForgetAndRetainOptions


class GradDiff(ForgetAndRetain):
    """Ascend the loss on the text to forget, and descend it on the retained text."""

    options_type = ForgetAndRetainOptions
    objective = "clients.local.objectives.language:GradDiffLoss"
