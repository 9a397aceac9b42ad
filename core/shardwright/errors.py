"""Errors whose text is meant for users: what is wrong, with the figure, and what to do."""


class ShardwrightError(Exception):
    """Shown as it is, with no traceback. `reason` names it in conditions and Events."""

    reason = "Failed"


class SpecError(ShardwrightError):
    reason = "InvalidSpec"


class ModelError(ShardwrightError):
    reason = "ModelUnavailable"


class UnsupportedModelError(ModelError):
    reason = "UnsupportedModel"


class NoFitError(ShardwrightError):
    reason = "DoesNotFit"
