"""Lion (arXiv 2302.06675): every weight moves by the learning rate, against the sign of its momentum.

llmtrain train data.train=corpus/ run.plugins=examples/lion.py optim.name=lion optim.lr=5e-4
"""

import torch

import llmtrain


@llmtrain.register("optimizer", "lion")
class Lion(torch.optim.Optimizer):
    """llmtrain applies weight decay, gradient clipping and the learning-rate schedule, so this class does not."""

    def __init__(self, params, lr, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["exp_avg"] = torch.zeros_like(weight)
                direction = state["exp_avg"].lerp(weight.grad, 1 - beta1).sign()
                weight.sub_(direction, alpha=group["lr"])
                state["exp_avg"].lerp_(weight.grad, 1 - beta2)
