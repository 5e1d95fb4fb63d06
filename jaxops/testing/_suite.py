"""Every check, by name."""

from collections.abc import Callable

from jaxops.testing import _numerics, _sharding, _transformations
from jaxops.testing._subject import Subject

CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        _numerics.values,
        _numerics.finite_differences,
        _numerics.half_precision,
        _numerics.x64,
        _transformations.eager,
        _transformations.one_argument_at_a_time,
        _transformations.vmap,
        _transformations.vmap_of_grad,
        _transformations.scan,
        _transformations.checkpoint,
        _transformations.second_order,
        _transformations.forward_mode,
        _transformations.export,
        _sharding.auto_sharding,
        _sharding.explicit_sharding,
        _sharding.explicit_feature_sharding,
        _sharding.shard_map,
    )
}
