from collections import Counter

from benchmarks.chaos import campaign


def test_every_kind_of_fault_on_real_processes(tmp_path):
    """`campaign` checks the steps lost and the final weights."""
    plans = {
        0: (1, ["kill_at_start", "flipped_byte", "full_disk", "missing_file"]),
        1: (2, ["kill_mid_save", "kill", "truncated_file"]),
        2: (1, ["other_ranks"]),
        3: (1, ["lengthened", "went_back", "empty_disk", "copied"]),
        4: (1, ["frozen_job", "vanished_folder", "stop", "repaired_file", "changed_key", "branched"]),
    }
    seen = Counter(what for what, _ in campaign(plans, tmp_path))
    assert seen.total() - seen["ends bit-equal"] - seen["ends close"] == 18
    assert seen["ends bit-equal"] >= 4 and seen["ends close"] >= 1
