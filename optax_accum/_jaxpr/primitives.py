"""Every primitive that we know by name. JAX may rename or replace any of them in a release.

There are two kinds of knowledge here, which fail differently on such a JAX.

An `Operation` is one that a rewrite has to find. It comes with an example, written with JAX's
public functions. If the example no longer traces to the expected primitive with the expected
parameters, the operation is not understood and matches nothing. An optimization then steps aside by
itself. A rewrite that correctness needs calls `check_understood`, which raises.

A `Names` set serves an analysis for which an unknown primitive is merely the cautious case. The
comment on each set says what that case is.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.sharding import AbstractMesh, PartitionSpec, use_abstract_mesh

_VECTOR = jax.ShapeDtypeStruct((2,), jnp.float32)


@contextlib.contextmanager
def on_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Makes `mesh` the current abstract mesh, even if it has another number of devices.

    JAX allows such a change only from an empty mesh, so one is set first.
    """
    with use_abstract_mesh(AbstractMesh((), ())), use_abstract_mesh(mesh):
        yield


@dataclasses.dataclass(eq=False)
class Operation:
    """A primitive that we rewrite, or whose inner functions we follow.

    Attributes:
        description: What a user would call it.
        names: The names that it has in the releases of JAX that we know.
        example: A function of a float32[2] array, whose last equation is this operation.
        params: The parameters of the equation that we read.
    """

    description: str
    names: tuple[str, ...]
    example: Callable[[jax.Array], Any]
    params: tuple[str, ...] = ()

    def matches(self, equation: JaxprEqn) -> bool:
        """Whether `equation` is this operation, in a form that we understand."""
        primitive, is_understood = self._in_this_jax
        return is_understood and equation.primitive is primitive

    def is_unknown_form(self, equation: JaxprEqn) -> bool:
        """Whether this JAX writes the operation as `equation` does, and we do not know that way."""
        primitive, is_understood = self._in_this_jax
        return not is_understood and equation.primitive is primitive

    @functools.cached_property
    def _in_this_jax(self) -> tuple[Primitive, bool]:
        """The primitive that the example traces to, and whether it is the one that we know."""
        with jax.disable_jit(False), on_mesh(AbstractMesh((), ())):
            # A new function each time, or JAX would answer from its cache.
            equation = jax.make_jaxpr(lambda x: self.example(x))(_VECTOR).eqns[-1]
        has_params = set(self.params) <= set(equation.params)
        return equation.primitive, equation.primitive.name in self.names and has_params


def check_understood(equation: JaxprEqn, operations: tuple[Operation, ...], task: str) -> None:
    """Raises if `equation` is one of `operations` in a form that we do not know.

    `task` completes the sentence "optax_accum cannot ...", and goes on to offer a way round.
    """
    for operation in operations:
        if operation.is_unknown_form(equation):
            raise NotImplementedError(
                f"JAX {jax.__version__} traces {operation.description} as the primitive "
                f"{equation.primitive.name!r}, in a form that this release of optax_accum does not "
                f"know. Upgrade optax_accum, or install an earlier JAX. Until then it cannot {task}"
            )


def _gradient_of(linear: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], Any]:
    """Returns the backward pass of a `linear` function from float32[2] to float32[2].

    That takes a cotangent, and returns a tuple of one cotangent.
    """
    return lambda x: jax.linear_transpose(linear, x)(x)


def _gradient_of_a_bias(x: jax.Array) -> Any:
    """An example function whose last equation is the sum that transposes a broadcast."""
    scalar = jax.ShapeDtypeStruct((), x.dtype)
    return jax.linear_transpose(lambda bias: lax.broadcast(bias, x.shape), scalar)(x)


def _shard_map(x: jax.Array) -> jax.Array:
    """An example function whose last equation is a `shard_map`."""
    mesh = AbstractMesh((1,), ("example",))
    return jax.shard_map(lax.sin, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())(x)


_SCATTER_PARAMS = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
SCAN_PARAMS = ("length", "reverse", "unroll")

SCATTER_ADD = Operation(
    "the gradient of a lookup",
    ("scatter-add",),
    _gradient_of(lambda table: table[lax.iota(jnp.int32, 2)]),
    _SCATTER_PARAMS,
)
REDUCE_SUM = Operation("the gradient of a broadcast", ("reduce_sum",), _gradient_of_a_bias)
ADD_GRADIENTS = Operation("a sum of two gradients", ("add_any",), _gradient_of(lambda x: x + x))
CAST = Operation("a cast", ("convert_element_type",), lambda x: x.astype(jnp.bfloat16))
TRANSPOSE = Operation("a transpose", ("transpose",), lambda x: x[None].T, ("permutation",))
SELECT = Operation("jnp.where", ("select_n",), lambda x: lax.select(x > 0, x, x))
SCAN = Operation(
    "lax.scan",
    ("scan",),
    lambda x: lax.scan(lambda carry, y: (carry * y, None), x, x)[0],
    ("jaxpr", *SCAN_PARAMS),
)
WHILE = Operation(
    "lax.while_loop",
    ("while",),
    lambda x: lax.while_loop(lambda x: x[0] > 0, lax.sin, x),
    ("cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"),
)
COND = Operation(
    "lax.cond", ("cond",), lambda x: lax.cond(x[0] > 0, lax.sin, lax.cos, x), ("branches",)
)
JIT = Operation(
    "jax.jit",
    ("jit",),
    lambda x: jax.jit(lax.sin)(x),
    (
        "jaxpr",
        "name",
        "in_shardings",
        "out_shardings",
        "in_layouts",
        "out_layouts",
        "donated_invars",
    ),
)
SHARD_MAP = Operation(
    "jax.shard_map",
    ("shard_map",),
    _shard_map,
    ("jaxpr", "mesh", "in_specs", "out_specs", "newly_manual_axes", "check_vma"),
)


class Names(frozenset[str]):
    """Names of primitives, given as one string."""

    def __new__(cls, words: str) -> "Names":
        """Returns the set of the names in `words`, which spaces separate."""
        return super().__new__(cls, words.split())

    def matches(self, equation: JaxprEqn) -> bool:
        """Whether the primitive of `equation` has one of these names."""
        return equation.primitive.name in self


def scatter_options(equation: JaxprEqn) -> dict[str, Any]:
    """Returns the keywords with which `lax.scatter_add` does what this scatter equation does."""
    names = *_SCATTER_PARAMS, "out_sharding"  # Only later releases have the last.
    return {name: equation.params[name] for name in names if name in equation.params}


def name_of(equation: JaxprEqn) -> str:
    """Returns the name of the equation's primitive, for a message."""
    return equation.primitive.name


def is_axis_effect(effect: object) -> bool:
    """Whether `effect` only marks the use of a named axis, and so is no side effect."""
    return type(effect).__name__ == "NamedAxisEffect"


def is_transposed(equation: JaxprEqn) -> bool:
    """Whether JAX has made the equation for a backward pass."""
    return "transpose(" in str(equation.source_info.name_stack)


# These run one inner function once, on their own operands, as `JIT` and `SHARD_MAP` do. Of an
# unknown one, every result is taken to depend on every operand.
CLOSED_CALL = Names("closed_call eval_jaxpr")
PLAIN_CALLS = Names("closed_call eval_jaxpr remat2")
CUSTOM_JVP = Names("custom_jvp_call")
CUSTOM_VJP = Names("custom_vjp_call")
# A kernel has a compiler of its own. No rewrite enters an unknown one either.
KERNEL = Names("pallas_call")

# These name an axis of devices, but send nothing along it. An unknown one is taken to send.
AXIS_INDEX = Names("axis_index")
MARK_VARYING = Names("pvary")
# `replica.py` takes the data axis out of these. It raises for an unknown one that names the axis.
ALL_REDUCE_SUM = Names("psum psum_invariant")
# `sharded_optimizer.py` raises for any other collective on a shard.
ALL_GATHER = Names("all_gather all_gather_invariant all_gather_reduced")

# The result has the values of the operand. That of an unknown one counts as changed.
COPIES = Names("copy name optimization_barrier pvary sharding_constraint")
# The result of these is zero if their operand is. An unknown zero is added like any other value.
FILLS = Names("broadcast_in_dim convert_element_type pvary reshard")
# The layers of a model. What comes from an unknown one is taken to be cheap to compute again.
COSTLY = Names("conv_general_dilated dot_general ffi_call pallas_call pure_callback")
# `check_loss` expects the rounding of their dtypes, besides the rounding that it measures.
ARITHMETIC = Names("add conv_general_dilated dot_general mul")

# `sharded_optimizer.py` accepts these on a shard. It raises for an unknown one.
ELEMENTWISE = Names(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type copy cos cosh device_put digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne
    neg nextafter not optimization_barrier or pow pvary real reduce_precision rem reshard round
    rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh xor
    """
)
# They move entries, but neither drop nor repeat any, as `optax.flatten` does.
REARRANGING = Names("concatenate reshape split squeeze transpose")
ADD = Names("add")
BROADCAST = Names("broadcast_in_dim")
DYNAMIC_SLICE = Names("dynamic_slice")

# These may leave out entries of their first operand. An unknown one is taken to pass every NaN on.
DROPPING = Names("dynamic_slice dynamic_update_slice gather scatter slice")
