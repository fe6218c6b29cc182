"""Per-layer gradient and update norms. They are logged less often as the run gets longer, to keep the metrics small."""

from collections.abc import Callable, Mapping

LAYER_PREFIX = "layers/"
RECORDS_PER_DOUBLING = 128  # The norms are logged this many times between step N and step 2N.


def layer_metrics(
    step: int, log_every: int, norms: Callable[[], Mapping[str, tuple[float, float]]]
) -> dict[str, float]:
    """Return the norms if this step logs them. That depends only on the step, so it is the same on all ranks."""
    log_index = step // log_every
    interval = max(1, 2 ** log_index.bit_length() // (2 * RECORDS_PER_DOUBLING))
    if log_index % interval:
        return {}
    by_layer = norms()
    return {
        f"{LAYER_PREFIX}{kind}/{layer}": float(f"{pair[index]:.5g}")
        for index, kind in enumerate(("grad_norm", "update_norm"))
        for layer, pair in by_layer.items()
    }
