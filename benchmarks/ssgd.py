"""The cost of one SSGD step on the forecaster's network, at m = 16 batches of 32.

The methods run interleaved on the same examples, so their ratios are robust to machine load.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import statistics
import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from chargefed.forecasting import network
from chargefed.forecasting.features import Examples
from chargefed.forecasting.round_types import Task, TrainingSettings
from chargefed.forecasting.ssgd import SSGD
from cs_client.privacy.noise import SecureNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.local_round import train_locally

BATCHES, BATCH_SIZE, STEPS, LEARNING_RATE, REPETITIONS = 16, 32, 10, 0.001, 15


def build_perceptron():
    sizes = [
        network.PERCEPTRON_INPUT_COUNT,
        *(neurons for neurons, _ in network.PERCEPTRON_LAYOUT.layers),
    ]
    modules = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*modules[:-1])


def compute_losses(outputs, targets):
    """Return a pinball loss, which costs about as much as the forecaster's."""
    errors = targets[:, :1] - outputs
    return (errors.abs() + torch.linspace(-0.8, 0.8, outputs.shape[1]) * errors).mean(1)


def step_with_separate_passes(model, inputs, targets):
    layers = list(model)[::2]
    totals = [0] * len(layers)
    for x, y in zip(inputs.chunk(BATCHES), targets.chunk(BATCHES), strict=True):
        model.zero_grad()
        compute_losses(model(x), y).sum().backward()
        for i, layer in enumerate(layers):
            base = torch.cat((layer.weight.grad, layer.bias.grad[:, None]), 1)
            totals[i] = totals[i] + nn.functional.normalize(base)
    with torch.no_grad():
        for layer, total in zip(layers, totals, strict=True):
            layer.weight.sub_(total[:, :-1], alpha=LEARNING_RATE / BATCHES)
            layer.bias.sub_(total[:, -1], alpha=LEARNING_RATE / BATCHES)


def step_with_sgd(model, inputs, targets):
    model.zero_grad()
    compute_losses(model(inputs), targets).mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.sub_(parameter.grad, alpha=LEARNING_RATE)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = BATCHES * BATCH_SIZE
    all_inputs = torch.randn(rows, network.INPUT_COUNT)
    inputs = all_inputs[:, : network.PERCEPTRON_INPUT_COUNT].contiguous()
    targets = torch.rand(rows, network.BASELINE_COLUMNS.stop)
    model = build_perceptron()
    ssgd = SSGD(model, compute_losses, learning_rate=LEARNING_RATE, batches=BATCHES)
    settings = TrainingSettings(
        steps=STEPS, batches=BATCHES, batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE
    )
    task = Task(1, 1, network.initialize_weights(0), settings)
    examples = Examples(all_inputs.numpy(), targets.numpy(), np.zeros(rows, np.int64))

    def repeat_step(step):
        return lambda: [step() for _ in range(STEPS)]

    methods = {
        "plain SGD": repeat_step(lambda: step_with_sgd(model, inputs, targets)),
        "separate passes": repeat_step(lambda: step_with_separate_passes(model, inputs, targets)),
        "SSGD, torch module": repeat_step(lambda: ssgd.step(inputs, targets)),
        "SSGD, station with protections": lambda: train_locally(
            task, examples, noise=SecureNoise(), policy=PrivacyPolicy()
        ),
    }
    cpu, wall = {name: [] for name in methods}, {name: [] for name in methods}
    for _ in range(REPETITIONS):
        for name, run in methods.items():
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            run()
            cpu[name].append((time.process_time() - cpu_start) / STEPS * 1e3)
            wall[name].append((time.perf_counter() - wall_start) / STEPS * 1e3)
    cpu_ms = {name: statistics.median(times) for name, times in cpu.items()}
    print(f"{'per step':32}CPU ms  wall ms  times plain SGD  speed-up on separate passes")
    for name in methods:
        print(
            f"{name:32}{cpu_ms[name]:6.2f}{statistics.median(wall[name]):9.2f}"
            f"{cpu_ms[name] / cpu_ms['plain SGD']:17.2f}"
            f"{cpu_ms['separate passes'] / cpu_ms[name]:29.1f}"
        )


if __name__ == "__main__":
    main()
