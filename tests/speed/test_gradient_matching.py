"""The hand-written gradients of the audit's matching objective equal torch's."""

import numpy as np
import pytest
import torch

from chargefed.forecasting.backpropagation import ForwardPass
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.network import LAYOUT, PERCEPTRON_LAYOUT
from chargefed.forecasting.ssgd import compute_mean_unit_gradient
from cs_client.audit.gradient_matching import MatchingObjective


def activate(values):
    results = torch.nn.functional.silu(values)
    return results, torch.autograd.grad(results.sum(), values, create_graph=True)[0]


@pytest.mark.parametrize(("batches", "batch_size"), [(1, 1), (1, 4), (5, 1), (16, 16)])
def test_gradients_equal_autograd(batches, batch_size):
    generator = np.random.default_rng(batches + batch_size)
    layers = PERCEPTRON_LAYOUT.split_layers(load_shipped_weights().astype(np.float64))
    targets = PERCEPTRON_LAYOUT.split_layers(generator.normal(size=LAYOUT.size))
    rows = generator.normal(size=(batches * batch_size, layers[0].shape[1] - 1))
    output_gradients = generator.normal(size=(len(rows), len(layers[-1])))

    actual = MatchingObjective(layers, targets, batches).compute_gradients(rows, output_gradients)

    variables = [torch.tensor(values, requires_grad=True) for values in (rows, output_gradients)]
    forward = ForwardPass(torch, list(map(torch.tensor, layers)), activate, variables[0])
    cosines = [
        torch.cosine_similarity(
            compute_mean_unit_gradient(layer.compute_base_gradients(batches)), torch.tensor(target)
        )
        for layer, target in zip(forward.backpropagate(variables[1]), targets, strict=True)
    ]
    mismatch = 1 - (cosines[0].square() if batch_size == 1 else torch.cat(cosines)).mean()
    expected = torch.autograd.grad(mismatch.add(1e-5).log(), variables)
    assert np.abs(actual[0]).max() > 1e-6
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, rtol=1e-6, atol=1e-10)
