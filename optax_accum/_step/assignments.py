"""Layers that assign to their own parameters, as `nnx.WeightNorm` and `nnx.SpectralNorm` do.

On the whole batch, such a layer is called once and so assigns once. To give the same result, every
microbatch has to start from the parameter as it was before the step. The same holds for the state
that the new value is computed from, such as the vector of a power iteration.
"""

from optax_accum._step.trace import Trace

_MICROBATCH = frozenset(["rows", "key"])


def state_behind_assignments(trace: Trace, changed_frozen: frozenset[int]) -> set[int]:
    """Returns the numbers of the leaves of the model's state that advance only once a step.

    Args:
        trace: The loss.
        changed_frozen: The leaves of the state that are frozen parameters to which it assigns. One
            whose value depends on the microbatch goes on to the next, as other state does.

    Raises:
        ValueError: If the value of a trained parameter depends on the microbatch.
    """
    trained = trace.assigned
    sources = trace.sources(lambda out: [out.assigned[i] for i in trained]) if trained else set()
    sources = _with_their_sources(trace, frozenset(sources))
    if sources & _MICROBATCH:
        raise ValueError(
            "The loss assigns to an nnx.Param that is trained, and the value depends on the rows "
            "or on random numbers, so each microbatch would give another. Keep that value in "
            "another kind of variable, which optax_accum.nnx.make_step carries on."
        )
    for leaf in changed_frozen:
        of_leaf = _with_their_sources(trace, frozenset([leaf]))
        sources |= frozenset() if of_leaf & _MICROBATCH else of_leaf
    return {x for x in sources if isinstance(x, int)}


def _with_their_sources(trace: Trace, sources: frozenset[str | int]) -> frozenset[str | int]:
    """Adds all that the new values of the state's leaves among `sources` depend on, repeatedly."""
    if not (leaves := [x for x in sources if isinstance(x, int)]):
        return sources
    more = sources | trace.sources(lambda out: [out.model_state[i] for i in leaves])
    return sources if more == sources else _with_their_sources(trace, more)
