"""What the loaders, layers and backward passes of one rank tell each other about training with the other ranks."""

import collections
import dataclasses
from typing import Any

from autodiff.distributed.joining import circumstances, launched, world
from autodiff.ops.effects import assumed
from autodiff.random import default_generator

__all__ = ["Step", "are_training", "launched", "share_of_constant", "training", "world"]

# Enough for a count to outlast what a loop logs while it accumulates gradients.
_TOTALS_KEPT = 256


@dataclasses.dataclass
class Step:
    """What is known of the batch that this rank has a part of."""

    # This rank's weight in the mean over the batch. None stands for equal weights.
    share: float | None = None
    # A checksum of the data set and the whole batch's indices, on which the ranks must agree.
    tag: int = 0
    # Whether the batch has no item for this rank, which has been given one that is not to count.
    stand_in: bool = False
    # The length of the whole batch, where that is known, and of this rank's part.
    items: int | None = None
    own_items: int = 0
    # Whether a DistributedSampler has divided the batch, so that the loader's `batch_size` is each rank's.
    is_sampled: bool = False
    # What `nn.parallel.weigh` was given, which overrules the denominators of the losses.
    weight: float | str | None = None


@dataclasses.dataclass
class Training:
    """What loaders, layers and backward passes tell each other."""

    step: Step = dataclasses.field(default_factory=Step)
    # Weak references to each model's `Replica`, oldest first.
    references: list = dataclasses.field(default_factory=list)
    # Whether `fit` or `evaluate` is running on all ranks.
    is_supervised: bool = False
    # How many backward passes have reached a replica.
    passes: int = 0
    # What earlier batches have shown of the numbers that losses are divided by. See `nn.objective.divisors`.
    divisors: dict = dataclasses.field(default_factory=dict)
    # The latest numbers that the user has added up over the ranks, and so may divide a loss by.
    totals: collections.deque = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_TOTALS_KEPT))

    @property
    def replicas(self) -> list:
        """One for each model that the ranks train together."""
        return [replica for reference in self.references if (replica := reference()) is not None]

    def remove(self, reference: Any) -> None:
        """Forget a replica. After the last one, the ranks draw the same random numbers again."""
        self.references = [other for other in self.references if other is not reference]
        if not self.references:
            self.step, self.divisors, default_generator.lane = Step(), {}, 0
            self.totals.clear()


training = Training()
circumstances.append(lambda: ", in a batch with no item for it, which drop_last=True avoids" * training.step.stand_in)


def are_training() -> bool:
    """Whether the ranks train a model together, and so hold parts of one batch."""
    return assumed(lambda: bool(training.references))


def share_of_constant() -> float:
    """How much this rank adds of something that the whole batch has once, such as the 1 in a denominator n + 1."""
    return 1.0 if training.step.items is None else training.step.own_items / max(training.step.items, 1)
