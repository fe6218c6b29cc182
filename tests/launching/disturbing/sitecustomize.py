"""On the path of a real job, this has each rank run the code in the file $DISTURBANCE at the end of each step."""

import itertools
import os
import signal
import time
from pathlib import Path

if "RANK" in os.environ:
    from llmtrain.training.stopping import StopController

    should_stop, steps = StopController.should_stop, itertools.count(1)

    def disturbed(stop):
        stopping = should_stop(stop)
        names = {"os": os, "signal": signal, "time": time, "stopping": stopping, "rank": stop.world.rank}
        exec(Path(os.environ["DISTURBANCE"]).read_text(), names | {"step": next(steps)})
        return stopping

    StopController.should_stop = disturbed
