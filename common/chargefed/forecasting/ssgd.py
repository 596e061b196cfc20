"""Super stochastic gradient descent (Duan et al., arXiv 2012.02076).

The gradients of n examples are summed into a base gradient, which is normalized to unit length per
neuron, weights and bias together. A step follows the mean of m such unit gradients, so it moves
no neuron further than the learning rate and is independent of the gradients' norms.

All m base gradients come from one backward pass. For a perceptron, `SSGD` and the station's
training both call `compute_ssgd_step`. Other modules are differentiated with `torch.vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from chargefed.forecasting.backpropagation import ForwardPass
from chargefed.forecasting.unit_gradients import compute_ssgd_step, compute_unit_scales

type Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> one loss per example

_ELEMENTWISE_ACTIVATIONS = (nn.GELU, nn.SiLU, nn.Tanh, nn.ReLU)


@torch.enable_grad()
def differentiate(function: Callable[[Tensor], Tensor], values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `function(values)` and the gradient of its sum."""
    variable = values.detach().requires_grad_()
    results = function(variable)
    (gradient,) = torch.autograd.grad(results.sum(), variable)
    return results.detach(), gradient


def compute_mean_unit_gradient(base_gradients: Tensor) -> Tensor:
    """Reduce `base_gradients` of shape (batches, neurons, width) to (neurons, width)."""
    return (base_gradients * compute_unit_scales(torch, base_gradients)).mean(0)


class _NeuronGroup(NamedTuple):
    parameter_names: tuple[str, ...]  # a weight, and its bias if it has one value per row
    neuron_count: int


class SSGD:
    """An SSGD optimizer for a torch module. `loss` returns one value per example.

    A neuron is one row or filter of a weight, together with its bias. A one-dimensional weight, as
    in a normalization layer, is a single neuron. Batch statistics are computed per base batch, and
    running statistics are updated with their mean.
    """

    def __init__(self, module: nn.Module, loss: Loss, *, learning_rate: float, batches: int):
        if batches < 1 or not learning_rate > 0:
            raise ValueError(
                f"batches and learning_rate must be positive, got {batches} and {learning_rate}"
            )
        self.module, self.loss = module, loss
        self.learning_rate, self.batches = learning_rate, batches
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._groups = _group_neurons(self._parameters)
        # Tie shared weights here: `tie_weights` fails to restore a layer that is used twice.
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._parameter_aliases = {
            alias: names[parameter]
            for prefix, submodule in module.named_modules()
            for alias, parameter in submodule.named_parameters(prefix, recurse=False)
            if parameter in names
        }
        self._activation = _find_perceptron_activation(module)
        # vmap has no batching rule for the fused recurrent kernels.
        self._is_recurrent = any(isinstance(child, nn.RNNBase) for child in module.modules())

    @torch.no_grad()
    def step(self, inputs: Tensor, targets: Tensor) -> None:
        """Take one step. The examples are split, in order, into `batches` equal base batches."""
        if len(inputs) == 0 or len(inputs) % self.batches:
            raise ValueError(
                f"len(inputs) must be a positive multiple of batches ({self.batches}), "
                f"got {len(inputs)}"
            )
        if self._activation is not None and inputs.dim() == 2:
            layers = [
                torch.cat((self._parameters[weight], self._parameters[bias][:, None]), 1)
                for (weight, bias), _ in self._groups
            ]
            activate = partial(differentiate, self._activation)
            perceptron = ForwardPass(torch, layers, activate, inputs)
            _, output_gradients = differentiate(
                lambda outputs: self.loss(outputs, targets), perceptron.outputs
            )
            gradients = perceptron.backpropagate(output_gradients)
            directions = compute_ssgd_step(torch, gradients, batches=self.batches).directions
        else:
            base_gradients = self._compute_base_gradients(inputs, targets)
            directions = [compute_mean_unit_gradient(gradients) for gradients in base_gradients]
        for (names, neuron_count), direction in zip(self._groups, directions, strict=True):
            parameters = [self._parameters[name] for name in names]
            widths = [parameter.numel() // neuron_count for parameter in parameters]
            for parameter, columns in zip(parameters, direction.split(widths, dim=1), strict=True):
                parameter.sub_(columns.reshape(parameter.shape), alpha=self.learning_rate)

    def _compute_base_gradients(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        """Give each batch its own view of the parameters, so one backward pass separates them."""

        def expand_per_batch(tensor: Tensor) -> Tensor:
            return tensor.detach().expand(self.batches, *tensor.shape)

        def compute_loss(state: dict[str, Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
            outputs = torch.func.functional_call(self.module, state, (inputs,), tie_weights=False)
            return self.loss(outputs, targets).sum()

        views = {name: expand_per_batch(p).requires_grad_() for name, p in self._parameters.items()}
        buffers = {name: expand_per_batch(b).clone() for name, b in self.module.named_buffers()}
        state = buffers | {alias: views[name] for alias, name in self._parameter_aliases.items()}
        inputs, targets = (t.unflatten(0, (self.batches, -1)) for t in (inputs, targets))
        with torch.enable_grad():
            if self._is_recurrent:
                states = ({name: t[i] for name, t in state.items()} for i in range(self.batches))
                losses = torch.stack(list(map(compute_loss, states, inputs, targets, strict=True)))
            else:
                losses = torch.vmap(compute_loss, randomness="different")(state, inputs, targets)
            values = torch.autograd.grad(losses.sum(), [*views.values()], materialize_grads=True)
        gradients = dict(zip(views, values, strict=True))
        for name, buffer in self.module.named_buffers():
            copies = buffers[name]
            buffer.copy_(copies.mean(0) if copies.is_floating_point() else copies[0])
        return [
            torch.cat([gradients[name].reshape(self.batches, count, -1) for name in names], 2)
            for names, count in self._groups
        ]


def _group_neurons(parameters: dict[str, nn.Parameter]) -> list[_NeuronGroup]:
    """Pair each weight with its bias. An unpaired parameter forms its own group."""
    groups, paired_biases = [], set()
    for name in sorted(parameters, key=lambda name: "bias" in _get_leaf_name(name)):
        if name in paired_biases:
            continue
        parameter, leaf_name = parameters[name], _get_leaf_name(name)
        bias = name.removesuffix(leaf_name) + leaf_name.replace("weight", "bias")
        names: tuple[str, ...] = (name,)
        if bias != name and bias in parameters and parameters[bias].shape == parameter.shape[:1]:
            names = (name, bias)
            paired_biases.add(bias)
        groups.append(_NeuronGroup(names, len(parameter) if parameter.dim() > 1 else 1))
    return groups


def _get_leaf_name(name: str) -> str:
    return name.rpartition(".")[2]


def _find_perceptron_activation(module: nn.Module) -> nn.Module | None:
    """Return the activation if `module` alternates trainable linear layers with one activation."""
    if type(module) is not nn.Sequential or len(module) < 3 or len(module) % 2 == 0:
        return None
    linear_layers, activations = list(module)[::2], list(module)[1::2]
    is_perceptron = (
        all(type(layer) is nn.Linear for layer in linear_layers)
        and sum(p.requires_grad for p in module.parameters()) == 2 * len(linear_layers)
        and type(activations[0]) in _ELEMENTWISE_ACTIVATIONS
        and not getattr(activations[0], "inplace", False)
        and len({repr(activation) for activation in activations}) == 1
        and not any(child._forward_hooks or child._forward_pre_hooks for child in module.modules())
    )
    return activations[0] if is_perceptron else None
