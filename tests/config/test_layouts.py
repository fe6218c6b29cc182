import re

import pytest

from llmtrain.config.compose import compose
from llmtrain.config.parallel import Layout, ParallelConfig, layout_of, valid_layouts
from llmtrain.errors import UserError

MODEL = ("model.dim=96", "model.heads=12", "model.kv_heads=2")


def layout(ranks, *overrides):
    config = compose(*MODEL, *overrides)
    return layout_of(config.parallel, ranks, config.model)


def test_the_remaining_ranks_shard_and_a_group_reads_the_same_rows():
    found = layout(24, "parallel.replicate=2", "parallel.tensor=2", "parallel.context=3")
    assert str(found) == "2 replicas x 2 shards x 3 context x 2 tensor"
    assert [found.data_rank(rank) for rank in range(24)] == [0] * 6 + [1] * 6 + [2] * 6 + [3] * 6


@pytest.mark.parametrize(
    ("ranks", "overrides", "reason", "nearest"),
    [
        (8, ["parallel.replicate=3"], "parallel.replicate=3 does not divide 8 ranks", Layout(4, 2)),
        (1, ["parallel.context=2"], "needs several ranks, as from `torchrun --nproc-per-node 2 ", Layout()),
        (8, ["parallel.tensor=4"], "parallel.tensor=4 does not divide model.kv_heads=2", Layout(1, 4, 1, 2)),
        (8, ["parallel.context=8"], "parallel.context=8 does not divide model.heads=12", Layout(1, 2, 4)),
        (8, ["parallel.context=4", "parallel.tensor=2"], "does not divide model.heads=12", Layout(1, 2, 4)),
        (4, ["parallel.tensor=2", "model.experts.count=4"], "parallel.tensor cannot split experts", Layout(1, 4)),
        (4, ["parallel.context=2", "model.objective=span"], "cannot split an encoder-decoder", Layout(1, 4)),
    ],
)
def test_an_impossible_layout_is_refused_with_valid_ones_to_paste(ranks, overrides, reason, nearest):
    with pytest.raises(UserError, match=re.escape(reason)) as refusal:
        layout(ranks, *overrides)
    suggestions = [line.partition("(")[0].split() for line in str(refusal.value).splitlines()[1:]]
    valid = [layout(ranks, *overrides, *suggestion) for suggestion in suggestions]
    assert valid[0] == nearest


def test_any_layout_is_accepted_before_the_model_shape_is_known():
    assert layout_of(ParallelConfig(tensor=7), 7) == Layout(tensor=7)


def test_all_valid_layouts_are_listed():
    found = [str(each) for each in valid_layouts(compose(*MODEL, "model.kv_heads=1").model, 4)]
    assert found == [
        "4 shards",
        "2 replicas x 2 shards",
        "4 replicas",
        "2 shards x 2 context",
        "2 replicas x 2 context",
        "4 context",
    ]


def test_a_wrong_zero_stage_gets_the_list_of_stages():
    with pytest.raises(UserError, match=r"parallel\.zero_stage: expected auto, 1, 2, 3, not 4"):
        compose("parallel.zero_stage=4")
