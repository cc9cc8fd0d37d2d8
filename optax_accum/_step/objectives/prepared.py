"""What the step needs to know of a loss, whatever its form."""

from collections.abc import Callable
from typing import NamedTuple

from optax_accum._core.trees import Tree
from optax_accum._metrics import Term
from optax_accum._step.batching.plan import Part
from optax_accum._step.results import Output
from optax_accum._transforms.accumulate.counts import Microbatch


class Seed(NamedTuple):
    """Where one microbatch's backward pass starts.

    Attributes:
        micro: What the window counts.
        cotangent: That of the loss's value, without the loss scale.
        empty: If the pass serves several losses, a flag for each that must add nothing.
    """

    micro: Microbatch
    cotangent: Tree
    empty: Tree = None


class Prepared(NamedTuple):
    """What is learnt from the whole batch, before any microbatch is differentiated.

    Attributes:
        seed: Gives each microbatch its `Seed`.
        beside: Values to deal out beside the batch.
        gradient: A scaled, weighted gradient that belongs to no microbatch.
        crosses: Whether the backward pass that gave it crosses devices.
        aux: Auxiliary values of the whole batch.
        terms: Terms of the whole batch.
    """

    seed: Callable[[Output, Part], Seed]
    beside: Tree = None
    gradient: Tree = None
    crosses: bool = False
    aux: Tree = None
    terms: dict[str, Term] | None = None
