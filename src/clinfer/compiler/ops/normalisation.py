"""Normalisations. Variances take two passes: the mean of squares loses all precision beside an outlier."""

from collections.abc import Callable, Sequence

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.notes import assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import (
    along,
    as_float,
    axes_of,
    axis_of,
    require,
    require_choice,
    require_shape,
    type_of,
)
from clinfer.compiler.ops.reductions import average, total
from clinfer.compiler.ops.registry import Node, operator

_MOST_TERMS = 8192  # of a group that one work-group sweeps alone


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The values, their mean, and the inverse of their deviation."""
    mean = average(x, axes)
    centred = x - mean
    inverse = 1 / (average(centred * centred, axes) + epsilon).sqrt()
    return centred * inverse, mean, inverse


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = x * scale.cast(x.dtype)
    return scaled if bias is None else scaled + bias.cast(x.dtype)


def _per_channel(x: Tensor, vector: Tensor, name: str) -> Tensor:
    require_shape(vector, x.shape[1:2] or [1], name)
    return along(vector, 1, x.rank).cast(x.dtype)


@operator("BatchNormalization", widen=True)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    node: Node,
) -> tuple[Tensor, ...]:
    given = {"scale": scale, "B": bias, "mean": mean, "var": variance}
    scale, bias, mean, variance = (
        _per_channel(x, item, name) if spatial else item.cast(x.dtype) for name, item in given.items()
    )
    running: list[Tensor] = []
    if training_mode:
        axes = [axis for axis in range(x.rank) if axis != 1]
        new_mean = average(x, axes)
        new_variance = average((x - new_mean) ** 2, axes)
        stored = node.scope.get(node.source.inputs[3])  # type: ignore[arg-type]
        assert isinstance(stored, Tensor)
        for old, new in ((mean, new_mean), (variance, new_variance)):
            running.append(
                build.reshape(old * momentum + new * (1 - momentum), stored.shape).cast(stored.dtype)
            )
        mean, variance = new_mean, new_variance
    factor = scale / (variance + epsilon).sqrt()
    return x * factor + (bias - mean * factor), *running


def _standardised_in_groups(x: Tensor, groups: Size, epsilon: float) -> Tensor:
    members = x.shape[1] // groups
    extents = [*x.shape[2:], members]

    def mean_of(term: Callable[[Value, Index], Value]) -> Tensor:
        def member(group: Index, inner: Index) -> Value:
            return term(x.at(group[0], group[1] * members + inner[-1], *inner[:-1]), group)

        return build.reduce("sum", [x.shape[0], groups], extents, member, x.dtype) / sizes.product(extents)

    def element(item: Size, channel: Size, *pixel: Size) -> Value:
        group = item, channel // members
        return (x.at(item, channel, *pixel) - mean.at(*group)) * inverse.at(*group)

    mean = mean_of(lambda value, _: value)
    inverse = 1 / (mean_of(lambda value, group: (value - mean.at(*group)) ** 2) + epsilon).sqrt()
    return compute(x.shape, element, x.dtype)


def _group_norm(x: Tensor, groups: Size, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Each channel, or each line of a large one, gets its own mean and variance, which are then combined.

    That is one pass, in order whether channels come first or last. A small group needs no such parts.
    `scale` and `bias` have a value for each channel, or for each group.
    """
    channels, pixels = x.shape[1], range(2, x.rank)
    members, area = channels // groups, sizes.product(x.shape[2:])
    by_lines = len(pixels) > 1 and build.are_many_pixels(area)
    part = pixels[-1:] if by_lines and sizes.bounds(x.shape[-1])[1] >= build.SHORTEST_LINE else pixels

    def over_the_group(term: Callable[[Index, Index], Value]) -> Tensor:
        """The mean of a term, which is given its part's index and the result's."""
        extents = [*means.shape[2:], members]

        def member(index: Index, inner: Index) -> Value:
            return term((index[0], index[1] // members * members + inner[-1], *inner[:-1]), index)

        shape = [*x.shape[:2], *[1] * len(pixels)]
        return build.reduce("sum", shape, extents, member, x.dtype) / sizes.product(extents)

    def spread(own: Index, index: Index) -> Value:
        apart = means.at(*own) - mean.at(*index)
        return variances.at(*own) + apart * apart

    def for_channels(vector: Tensor, name: str) -> Tensor:
        if vector.shape == (groups,):
            vector = compute([channels], lambda channel: vector.at(channel // members), vector.dtype)
        return _per_channel(x, vector, name)

    if members == 1 and part == pixels:
        result = standardised(x, pixels, epsilon)[0]
    elif sizes.is_static([members, area]) and build.WHOLE_AXES_TERMS <= area <= _MOST_TERMS // max(
        members, 1
    ):
        result = _standardised_in_groups(x, groups, epsilon)
    else:
        means = average(x, part)
        variances = average((x - means) ** 2, part)
        mean = over_the_group(lambda own, _: means.at(*own))
        result = (x - mean) * (1 / (over_the_group(spread) + epsilon).sqrt())
    return affine(result, for_channels(scale, "scale"), for_channels(bias, "bias"))


def _before_grouping(x: Tensor) -> Tensor:
    """PyTorch spells a group norm as an instance norm of [batch, groups, all the rest]."""
    source = build.reshaped_from(x)
    if source is None or x.rank != 3 or source.rank < 3 or source.shape[0] != x.shape[0]:
        return x
    return source if sizes.divide_exactly(source.shape[1], x.shape[1]) else x


@operator("InstanceNormalization", widen=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank > 1, "its input has no channels")
    require_shape(scale, x.shape[1:2], "scale")
    require_shape(bias, x.shape[1:2], "B")
    return build.reshape(_group_norm(_before_grouping(x), x.shape[1], scale, bias, epsilon), x.shape)


@operator("GroupNormalization", widen=True, ignores=("stash_type",))
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    require(num_groups > 0 and x.rank > 1, "it has no groups")
    assume_equal(x.shape[1] % num_groups, 0, "{} channels don't make {} equal groups", x.shape[1], num_groups)
    return _group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", widen=True)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    result, mean, inverse = standardised(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return affine(result, scale, bias), mean.cast(type_of(stash_type)), inverse.cast(type_of(stash_type))


def root_mean_square_scaled(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    inverse = 1 / (average(x * x, range(axis_of(axis, x.rank), x.rank)) + epsilon).sqrt()
    return x * inverse, inverse


# ONNX Runtime writes its SimplifiedLayerNormalization into the standard domain.
@operator("RMSNormalization", "SimplifiedLayerNormalization", ignores=("stash_type",))
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor]:
    result, inverse = root_mean_square_scaled(as_float(x), axis, epsilon)
    return affine(result, scale, None).cast(scale.dtype), inverse.cast(FLOAT32)


@operator("MeanVarianceNormalization", widen=True)
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    chosen = axes_of(axes, x.rank) or list(range(x.rank))
    centred = x - average(x, chosen)
    return centred / (average(centred * centred, chosen).sqrt() + epsilon)


@operator("LpNormalization", widen=True)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_choice("order", p, 1, 2)
    axes = [axis_of(axis, x.rank)]
    norm = total(abs(x), axes) if p == 1 else total(x * x, axes).sqrt()
    return norm.equals(0).where(0, x / norm)


@operator("LRN", widen=True)
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(size > 0, "its size is not positive")

    def square(index: Index, inner: Index) -> Value:
        return x.padded(*build.replaced(index, 1, index[1] + inner[0] - (size - 1) // 2)) ** 2

    return x / (bias + alpha / size * build.reduce("sum", x.shape, [size], square)) ** beta
