"""Per-layer gradient and update norms. They are logged less often as the run gets longer, to keep the metrics small."""

from collections.abc import Callable, Mapping

LAYER_PREFIX = "layers/"
RECORDS_PER_DOUBLING = 128  # The number of records each time that the step count doubles.


def layer_metrics(
    step: int, log_every: int, norms: Callable[[], Mapping[str, tuple[float, float]]]
) -> dict[str, float]:
    """Return the norms if they are due. That depends only on the step, so all ranks and all resumes agree."""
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
