import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from chargefed import SSGD
from chargefed.forecasting.ssgd import compute_mean_unit_gradient


def compute_squared_error(outputs, targets):
    return (outputs - targets).square().sum(1)


def run_reference_step(module, inputs, targets, *, batches, learning_rate):
    """The paper's algorithm: one backward pass per batch, one norm per neuron."""
    steps = {p: torch.zeros_like(p) for p in module.parameters() if p.requires_grad}
    for x, y in zip(inputs.chunk(batches), targets.chunk(batches), strict=True):
        module.zero_grad()
        compute_squared_error(module(x), y).sum().backward()
        for neuron in iterate_neurons(module, steps):
            norm = sum(p.grad[row].square().sum() for p, row in neuron).sqrt()
            if norm > 0:
                for p, row in neuron:
                    steps[p][row] += p.grad[row] / norm
    with torch.no_grad():
        for parameter, step in steps.items():
            parameter -= learning_rate * step / batches


def iterate_neurons(module, trained):
    visited = set()
    for submodule in module.modules():
        parameters = {n: p for n, p in submodule.named_parameters(recurse=False) if p in trained}
        for name, weight in parameters.items():
            if "bias" in name or weight in visited or weight.grad is None:
                continue
            visited.add(weight)
            group = [
                weight,
                *[p for n, p in parameters.items() if n == name.replace("weight", "bias")],
            ]
            for row in range(len(weight)) if weight.dim() > 1 else [...]:
                yield [(p, row) for p in group]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.head, self.unused = nn.Linear(4, 2), nn.Linear(2, 2)

    def forward(self, inputs):
        return self.head(self.block(inputs).mean(1))


def build_perceptron(activation):
    return nn.Sequential(
        nn.Linear(6, 8), activation(), nn.Linear(8, 5), activation(), nn.Linear(5, 2)
    )


def build_partly_frozen_perceptron():
    module = build_perceptron(nn.GELU)
    module[0].requires_grad_(False)
    return module


def build_tied_perceptron():
    shared_layer = nn.Linear(6, 6)
    return nn.Sequential(shared_layer, nn.Tanh(), shared_layer, nn.Tanh(), nn.Linear(6, 2))


def build_convolutional_network():
    return nn.Sequential(
        nn.Conv2d(1, 3, 3, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Conv2d(3, 4, 2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 2),
    )


MODULES = {
    "gelu": (lambda: build_perceptron(nn.GELU), (6,)),
    "silu": (lambda: build_perceptron(nn.SiLU), (6,)),
    "tanh": (lambda: build_perceptron(nn.Tanh), (6,)),
    "relu": (lambda: build_perceptron(nn.ReLU), (6,)),
    "softplus": (lambda: build_perceptron(nn.Softplus), (6,)),
    "linear": (lambda: nn.Linear(6, 2), (6,)),
    "frozen": (build_partly_frozen_perceptron, (6,)),
    "tied": (build_tied_perceptron, (6,)),
    "convolutional": (build_convolutional_network, (1, 7, 7)),
    "recurrent": (Recurrent, (4, 3)),
    "attention": (Attention, (3, 4)),
}


@pytest.mark.parametrize("kind", MODULES)
def test_step_matches_per_batch_reference(kind):
    torch.manual_seed(0)
    build_module, shape = MODULES[kind]
    module = build_module().double()
    reference, initial = copy.deepcopy(module), copy.deepcopy(module)
    optimizer = SSGD(module, compute_squared_error, learning_rate=0.1, batches=4)

    for _ in range(3):
        inputs, targets = torch.randn(20, *shape).double(), torch.randn(20, 2).double()
        optimizer.step(inputs, targets)
        run_reference_step(reference, inputs, targets, batches=4, learning_rate=0.1)

    torch.testing.assert_close(list(module.parameters()), list(reference.parameters()))
    assert not all(map(torch.equal, module.parameters(), initial.parameters(), strict=True))


def test_step_supports_dropout_and_running_statistics():
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 2))
    inputs = torch.randn(32, 3) + 5

    SSGD(module, compute_squared_error, learning_rate=0.1, batches=4).step(
        inputs, torch.zeros(32, 2)
    )

    torch.testing.assert_close(module[0].running_mean, 0.1 * inputs.mean(0))
    assert module[0].num_batches_tracked == 1


@given(st.integers(0, 1000), st.floats(1e-6, 1e6))
def test_mean_unit_gradient_is_scale_invariant_and_bounded(seed, factor):
    base = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(seed))

    step = compute_mean_unit_gradient(base * factor)

    torch.testing.assert_close(step, compute_mean_unit_gradient(base))
    assert step.norm(dim=1).max() <= 1 + 1e-6


def test_zero_gradient_gives_zero_step():
    assert not compute_mean_unit_gradient(torch.zeros(2, 3, 4)).any()


def test_step_rejects_examples_not_divisible_by_batches():
    optimizer = SSGD(nn.Linear(2, 2), compute_squared_error, learning_rate=0.1, batches=4)

    with pytest.raises(ValueError, match=r"multiple of batches \(4\), got 10"):
        optimizer.step(torch.zeros(10, 2), torch.zeros(10, 2))
