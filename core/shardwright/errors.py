"""Errors whose text is meant for users: what is wrong, with the figure, and what to do."""


class ShardwrightError(Exception):
    """An error that is shown as it is, with no traceback. `reason` names it in conditions and Events."""

    reason = "Failed"


class SpecError(ShardwrightError):
    """The manifest, or another file that the user gave, is wrong."""

    reason = "InvalidSpec"


class ModelError(ShardwrightError):
    """The model's files cannot be reached or read."""

    reason = "ModelUnavailable"


class UnsupportedModelError(ModelError):
    """The model is readable, but Shardwright cannot run it."""

    reason = "UnsupportedModel"


class UnsuitableDraftError(SpecError):
    """The draft model is readable, but cannot draft for this model."""

    reason = "UnsuitableDraft"


class NoFitError(ShardwrightError):
    """The model does not fit the nodes that may be used."""

    reason = "DoesNotFit"
