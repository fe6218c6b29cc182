import threading

import pytest

from llmtrain.runtime.background import in_background, in_parallel


def test_a_background_call_runs_on_a_daemon_thread_and_keeps_its_exception():
    thread = in_background(threading.current_thread, "mine").result(30)
    assert (thread.name, thread.daemon) == ("mine", True)
    assert isinstance(in_background(lambda: 1 / 0, "mine").exception(30), ZeroDivisionError)


def test_a_parallel_map_keeps_the_order_and_raises_the_first_error():
    assert in_parallel(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ValueError, match="first"):
        in_parallel(int, ["1", "first", "second"])
