"""Real `llmtrain train` processes, to send signals to."""

import multiprocessing
import os
import signal
import socket
import sys
import time

TIMEOUT_S = 200
HEARTBEAT_S = 0.25  # So that taking over a lease takes one second instead of twenty.


class Processes:
    """One launch of `llmtrain train`. The ranks are forked from a server that has imported torch, to save that time."""

    def __init__(self, settings, ranks, log, env=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.preloaded"])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **(env or {})}
        self.log = log
        log.write_text("")
        self.ranks = [
            context.Process(target=_rank, args=(settings, env | {"RANK": rank, "LOCAL_RANK": rank}, log), daemon=True)
            for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()

    def until(self, condition):
        """Wait until `condition()` is true. Return False if the job ends first."""
        deadline = time.monotonic() + TIMEOUT_S
        while all(process.is_alive() for process in self.ranks):
            if condition():
                return True
            assert time.monotonic() < deadline, f"The job hangs:\n{self.log.read_text()}"
            time.sleep(0.004)
        return False

    def send(self, number, ranks=None):
        for process in ranks or self.ranks:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self):
        for process in self.ranks:
            process.join(TIMEOUT_S)
        statuses = [process.exitcode for process in self.ranks]
        self.send(signal.SIGKILL)
        assert None not in statuses, f"A rank does not end:\n{self.log.read_text()}"
        return statuses

    def succeed(self):
        assert not any(self.wait()), self.log.read_text()


def _rank(settings, env, log):
    import torch

    from llmtrain.cli import main
    from llmtrain.runs import lease

    lease.HEARTBEAT_SECONDS = HEARTBEAT_S
    socket.gethostname = lambda: env.get("HOST", "first")
    os.environ.update({name: str(value) for name, value in env.items()}, GLOO_SOCKET_IFNAME="lo")
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    torch.set_num_threads(1)
    sys.exit(main(["train", *settings]))
