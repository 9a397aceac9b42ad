"""Reading a draft model's headers and tokenizer for the operator, which opens no model, and checking that it suits."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial

from tokenizers import Tokenizer

from shardwright.api.caches import model_digest
from shardwright.api.plan import ModelRef
from shardwright.api.spec import DRAFT_FIELD, shown_source
from shardwright.api.status import InspectedDraft
from shardwright.errors import ModelError, ShardwrightError, UnsuitableDraftError, UnsupportedModelError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.profile import ModelProfile
from shardwright.protocol.packed_profiles import packed
from shardwright.sources import ReadContext, open_source
from shardwright.sources.peers.directory import PeerDirectory
from shardwright_gateway.model import Model, read_tokenizer
from shardwright_gateway.tasks import run_in_thread, start_task

log = logging.getLogger(__name__)
_ATTEMPTS = 3  # at a failing source, since a first plan waits for the outcome
_MAX_BACK_OFF_SECONDS = 60
_POLL_SECONDS = 0.05
_LEAST_COMMON_SHARE = 0.9  # of the ids. Models of one family differ in padding, and in a few added tokens
_CURE = f"set {DRAFT_FIELD} to a small model of the same family, or remove spec.model.draft"


def inspect_draft(ref: ModelRef, model: Model, peers: PeerDirectory | None = None) -> tuple[ModelRef, ModelProfile]:
    """Returns the draft with its commit, and its profile. Raises UnsuitableDraftError if it can never be used."""
    if model.pooling or not model.profile.can_verify_drafts:
        why = "it only makes embeddings" if model.pooling else "its recurrent layers cannot take a wrong token back"
        raise UnsuitableDraftError(f"the model cannot use a draft, since {why}; remove spec.model.draft")
    name = f"the draft {shown_source(ref.source)}"
    try:
        with closing(open_source(ref, ReadContext(peers=peers or PeerDirectory(), attempts=_ATTEMPTS))) as source:
            checkpoint = open_checkpoint(source, vocabulary=True)
            tokenizer = read_tokenizer(source, checkpoint.settings)
            pinned, profile = ref.model_copy(update={"commit": source.commit}), checkpoint.profile()
    except ShardwrightError as error:
        kind = UnsuitableDraftError if isinstance(error, UnsupportedModelError) else ModelError
        raise kind(_about_draft(str(error))) from None
    if checkpoint.blueprint.pooling:
        raise UnsuitableDraftError(f"{name} is an embedding model, which writes no tokens; {_CURE}")
    if profile.is_recurrent:
        raise UnsuitableDraftError(
            f"{name} has recurrent layers, which a draft model must not have; name one with attention alone, or remove "
            "spec.model.draft, so that the model drafts with its own MTP layer if it has one"
        )
    if difference := _vocabulary_difference(model.tokenizer, tokenizer):
        raise UnsuitableDraftError(f"{name} has another vocabulary than the model: {difference}; {_CURE}")
    return pinned, profile


def _about_draft(message: str) -> str:
    """A source's errors speak of the model and its fields."""
    for field in ("source", "revision"):
        message = message.replace(f"spec.model.{field}", f"spec.model.draft.{field}")
    return message if DRAFT_FIELD in message else f"{DRAFT_FIELD}: {message}"


def _vocabulary_difference(model: Tokenizer, draft: Tokenizer) -> str | None:
    """Says how the ids of two tokenizers differ in meaning, if that is more than their padding and added tokens."""
    ours, theirs = ({token: text for text, token in each.get_vocab().items()} for each in (model, draft))
    added = model.get_added_tokens_decoder().keys() | draft.get_added_tokens_decoder().keys()
    common = ours.keys() & theirs.keys()
    different = {token for token in common if ours[token] != theirs[token]}
    if ordinary := different - added:
        first = min(ordinary)
        example = f"{first}, which is {theirs[first][:40]!r} in the draft and {ours[first][:40]!r} in the model"
        return f"{len(ordinary)} of its {len(theirs)} token ids mean something else, such as {example}"
    if len(common - different) < _LEAST_COMMON_SHARE * max(len(ours), len(theirs)):
        return f"it has {len(theirs)} tokens and the model {len(ours)}, of which {len(common - different)} are the same"
    return None


class DraftInspector:
    """Inspects the draft that an assignment names, again and again until it is found usable."""

    def __init__(self, peers: PeerDirectory, model_named: Callable[[ModelRef], Model | None]) -> None:
        self.finding: InspectedDraft | None = None
        self._peers = peers
        self._model_named = model_named
        self._pair: tuple[ModelRef | None, ModelRef] | None = None
        self._task: asyncio.Task[None] | None = None

    def assign(self, draft: ModelRef | None, model: ModelRef) -> None:
        if (draft, model) == self._pair:
            return
        self._pair = draft, model
        self.finding = None
        if self._task:
            self._task.cancel()
        self._task = None
        if draft:
            self._task = start_task(
                self._inspect(draft, model), "reading the draft", partial(self._crashed, draft, model)
            )

    async def _inspect(self, draft: ModelRef, target: ModelRef) -> None:
        while (model := self._model_named(target)) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        target_digest = model_digest(model.ref)
        delay = 1
        while True:
            try:
                work = partial(inspect_draft, draft, model, self._peers)
                pinned, profile = await run_in_thread(work, "reading the draft")
            except ShardwrightError as error:
                log.info("cannot use the draft model: %s", error)
                self.finding = InspectedDraft(
                    model=draft, target_digest=target_digest, reason=error.reason, message=str(error)
                )
                delay = min(2 * delay, _MAX_BACK_OFF_SECONDS)
                await asyncio.sleep(_MAX_BACK_OFF_SECONDS if isinstance(error, UnsuitableDraftError) else delay)
            else:
                self.finding = InspectedDraft(model=pinned, target_digest=target_digest, profile=packed(profile))
                return

    def _crashed(self, draft: ModelRef, target: ModelRef) -> None:
        """The model must not wait for an outcome that will never come."""
        if self._pair == (draft, target) and (model := self._model_named(target)):
            message = "the gateway failed while it read the draft; its log has the cause"
            self.finding = InspectedDraft(
                model=draft, target_digest=model_digest(model.ref), reason=ShardwrightError.reason, message=message
            )
