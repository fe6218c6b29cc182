"""A callback that stops a run once its validation loss no longer improves.

llmtrain train data.train=corpus/ run.plugins=examples/early_stopping.py run.callbacks=early_stopping
"""

import math

import llmtrain


@llmtrain.register("callback", "early_stopping")
class EarlyStopping(llmtrain.Callback):
    def __init__(self, patience=2):
        self.patience, self.best, self.misses = patience, math.inf, 0

    def on_evaluate(self, trainer, metrics):
        loss = metrics["val/loss"]
        self.misses = 0 if loss < self.best else self.misses + 1
        self.best = min(self.best, loss)
        trainer.log({"val/best_loss": self.best})
        if self.misses >= self.patience:
            trainer.request_stop()

    def state_dict(self):
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state):
        self.best, self.misses = state["best"], state["misses"]
