"""What a plan holds for speculative decoding, and the memory that a draft model takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from shardwright.api.capacity import DRAFT_SEQ_LEN, ShardCapacity, draft_capacity
from shardwright.api.plan import ModelRef, PlannedDraft, PlanTerms
from shardwright.api.spec import Precision
from shardwright.model.profile import ModelProfile
from shardwright_operator.planner.cost.memory import footprint, gpu_host_bytes
from shardwright_operator.planner.cost.step_size import GPU_STEP_TOKENS
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES


@dataclass(frozen=True)
class DraftModel:
    """A draft model that a gateway has found to suit the model."""

    ref: ModelRef
    profile: ModelProfile

    @property
    def weights(self) -> Precision:
        """Drafts cannot change an answer, so floats would only make them slower."""
        return Precision.INT8 if self.profile.is_float else Precision.FULL

    @property
    def capacity(self) -> ShardCapacity:
        """It is counted for the largest step, so that its size does not depend on the plan's."""
        return draft_capacity(min(self.profile.max_seq_len, DRAFT_SEQ_LEN), GPU_STEP_TOKENS[0])

    @cached_property
    def host_bytes(self) -> int:
        """What it adds to the host RAM of a GPU's worker."""
        return gpu_host_bytes(self.profile, self.capacity, self.weights, group_size=1) - GPU_WORKER_HOST_BYTES

    def planned(self, gpu: bool) -> PlannedDraft:
        sizes = footprint(self.profile, self.capacity, gpu=gpu)
        return PlannedDraft(
            model=self.ref,
            layers=len(self.profile.layers),
            weights=self.weights,
            max_seq_len=self.capacity.max_seq_len,
            memory_bytes=int(sizes.memory[self.weights][0, -1]) - sizes.runtime,  # it shares its worker's
        )


@dataclass(frozen=True)
class Speculation:
    """What a layout has to hold beside the model. Drafts from a request's own text need only the rollback memory."""

    draft_tokens: int = 0  # for which recurrent layers have rollback memory
    mtp: bool = False
    draft_on_cpu: PlannedDraft | None = None
    draft_on_gpu: PlannedDraft | None = None

    @classmethod
    def of(cls, plan: PlanTerms) -> Self:
        return cls(plan.draft_tokens or 0, bool(plan.mtp), plan.draft, plan.draft)

    @property
    def draft(self) -> bool:
        return self.draft_on_cpu is not None

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """More is better."""
        return self.draft, self.mtp, bool(self.draft_tokens)

    def draft_on(self, gpu: bool) -> PlannedDraft | None:
        return self.draft_on_gpu if gpu else self.draft_on_cpu

    def draft_bytes(self, gpu: bool) -> int:
        draft = self.draft_on(gpu)
        return draft.memory_bytes if draft else 0
