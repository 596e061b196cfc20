"""Train the two discriminators, and export them as matrices so that scanning needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from cs_client.guard.detection.model import LEAKY_RELU_SLOPE, Network
from cs_client.guard.flows import Floats

LATENT_SIZE = 8
GAN_STEPS = 400
GAN_BATCH_SIZE = 96


@contextmanager
def _use_seed(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def train_classifier(
    vectors: Floats, classes: np.ndarray, class_count: int, *, steps: int, seed: int
) -> Network:
    """Train the attack discriminator, which outputs `class_count` logits. Class 0 is benign."""
    # Half of each batch is benign, and rare families are oversampled.
    sample_weights = np.bincount(classes)[classes] ** -0.5
    sample_weights[classes == 0] *= (
        sample_weights[classes > 0].sum() / sample_weights[classes == 0].sum()
    )
    batches = np.random.default_rng(seed).choice(
        len(classes), (steps, 256), p=sample_weights / sample_weights.sum()
    )
    mean, scale = vectors.mean(axis=0), np.maximum(vectors.std(axis=0), 0.5)
    inputs, targets = torch.from_numpy((vectors - mean) / scale), torch.from_numpy(classes)
    with _use_seed(seed):
        layers = [nn.Linear(inputs.shape[1], 96), nn.Linear(96, 48), nn.Linear(48, class_count)]
        network = _build_sequential(layers)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
        for batch in torch.from_numpy(batches):
            loss = cross_entropy(network(inputs[batch]), targets[batch], label_smoothing=0.002)
            _apply_gradient_step(optimiser, loss)
            schedule.step()
    (weights, bias), *other_layers = _to_matrices(layers, inputs.shape[1])
    return Network([(weights / scale[:, None], bias - (mean / scale) @ weights), *other_layers])


def train_gan(benign: Floats, attacks: Floats, *, adversarial: bool, seed: int) -> Network:
    """Train the anomaly discriminator, a convolutional GAN that reconstructs `benign` flows.

    As in GANomaly, the generator is an autoencoder with a feature-matching loss. The GAN's
    discriminator also receives `attacks` as fake examples. Only the generator is returned.
    """
    width = benign.shape[1]
    real_flows, attack_flows = torch.from_numpy(benign), torch.from_numpy(attacks)
    with _use_seed(seed):
        layers = [
            *_build_encoder_layers(width),
            nn.Sequential(nn.Linear(64, LATENT_SIZE), nn.Linear(LATENT_SIZE, 64)),
            _build_convolution(nn.ConvTranspose1d, 16, 8),
            _build_convolution(nn.ConvTranspose1d, 8, 4),
            nn.Linear(64, width),
        ]
        generator, discriminator_body, discriminator_head = (
            _build_sequential(layers),
            _build_sequential(_build_encoder_layers(width)),
            nn.Linear(64, 1),
        )
        generator_optimiser = torch.optim.Adam(generator.parameters(), fused=True)
        discriminator_optimiser = torch.optim.Adam(
            [*discriminator_body.parameters(), *discriminator_head.parameters()],
            1e-3,
            betas=(0.5, 0.999),
            fused=True,
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            generator_optimiser, 0.01, total_steps=GAN_STEPS
        )
        for _ in range(GAN_STEPS):
            real = real_flows[torch.randint(len(benign), (GAN_BATCH_SIZE,))]
            reconstructed = generator(real)
            loss = mse_loss(reconstructed, real)
            if adversarial:
                attack_batch = attack_flows[torch.randperm(len(attacks))[: GAN_BATCH_SIZE // 4]]
                features = discriminator_body(
                    torch.cat([real, reconstructed.detach(), attack_batch])
                )
                is_real = (torch.arange(len(features)) < GAN_BATCH_SIZE).float()
                _apply_gradient_step(
                    discriminator_optimiser,
                    binary_cross_entropy_with_logits(discriminator_head(features)[:, 0], is_real),
                )
                loss = loss + 0.02 * mse_loss(
                    discriminator_body(reconstructed), features[:GAN_BATCH_SIZE].detach()
                )
            _apply_gradient_step(generator_optimiser, loss)
            schedule.step()
    return Network(_to_matrices(layers, width))


def _build_encoder_layers(width: int) -> list[nn.Module]:
    # Columns have no spatial order, so a dense layer precedes the convolutions.
    return [
        nn.Linear(width, 64),
        _build_convolution(nn.Conv1d, 4, 8),
        _build_convolution(nn.Conv1d, 8, 16),
    ]


def _build_convolution(
    layer_type: type[nn.Conv1d | nn.ConvTranspose1d], in_channels: int, out_channels: int
) -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (in_channels, -1)),
        layer_type(in_channels, out_channels, 4, stride=2, padding=1),
        nn.Flatten(),
    )


def _build_sequential(layers: list) -> nn.Sequential:
    return nn.Sequential(
        *[part for layer in layers for part in (layer, nn.LeakyReLU(LEAKY_RELU_SLOPE))][:-1]
    )


def _apply_gradient_step(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def _to_matrices(layers: list, width: int) -> list[tuple[Floats, Floats]]:
    """Return each layer's weights and bias. All are affine, so unit vectors determine them."""
    matrices = []
    for layer in layers:
        bias = layer(torch.zeros(1, width))[0]
        matrices.append(((layer(torch.eye(width)) - bias).numpy(), bias.numpy()))
        width = len(bias)
    return matrices
