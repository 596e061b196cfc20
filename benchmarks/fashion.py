"""SSGD against plain SGD at large batches on Fashion-MNIST (Debian's dataset-fashion-mnist).

Both get the same small convolutional network, starting weights, batches, epochs and schedule, and
choice of three learning rates. The rate is chosen on training images that are held out; only that
run is scored on the test images.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from chargefed import SSGD

HELD_OUT_COUNT = 2656  # leaves 57,344 images, a multiple of both batch sizes
RATES = (0.1, 0.25, 0.6)
# batch size, base batches per step, and the accuracies that SSGD's authors report
CASES = ((1024, 16, {"SGD": 0.8569, "SSGD": 0.8668}), (8192, 64, {"SGD": 0.8325, "SSGD": 0.8648}))


def load_split(directory, split):
    def read_array(name, header_bytes):
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_bytes).copy())

    images = read_array("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return (images - 0.286) / 0.353, read_array("labels-idx1", 8).long()


def compute_losses(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def train_model(method, rate, images, labels, *, batch, batches, epochs, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 48),
        nn.ReLU(),
        nn.Linear(48, 10),
    )
    ssgd = SSGD(model, compute_losses, learning_rate=rate, batches=batches)
    sgd = torch.optim.SGD(model.parameters(), lr=rate)
    order = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(batch)]
    for step, rows in enumerate(order):
        # Linear warm-up over 10% of the steps, then linear decay to zero.
        progress = (step + 0.5) / len(order)
        ssgd.learning_rate = sgd.param_groups[0]["lr"] = rate * min(
            progress / 0.1, (1 - progress) / 0.9
        )
        if method == "SSGD":
            ssgd.step(images[rows], labels[rows])
        else:
            sgd.zero_grad()
            compute_losses(model(images[rows]), labels[rows]).mean().backward()
            sgd.step()
    return model


@torch.no_grad()
def compute_accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    images, labels = load_split(options.data, "train")
    training = images[HELD_OUT_COUNT:], labels[HELD_OUT_COUNT:]
    held_out, test = (
        (images[:HELD_OUT_COUNT], labels[:HELD_OUT_COUNT]),
        load_split(options.data, "t10k"),
    )

    for batch, batches, reported in CASES:
        settings = {"batch": batch, "batches": batches, "epochs": options.epochs}
        for method in reported:
            start_time = time.process_time()
            models = {
                r: train_model(method, r, *training, **settings, seed=options.seed) for r in RATES
            }
            scores = {rate: compute_accuracy(model, *held_out) for rate, model in models.items()}
            best_rate = max(scores, key=scores.get)
            test_accuracy = compute_accuracy(models[best_rate], *test)
            print(
                f"batch {batch}, {method}: test {test_accuracy:.4f} at rate {best_rate} "
                f"(authors: {reported[method]}); held out "
                + ", ".join(f"{rate}: {score:.4f}" for rate, score in scores.items())
                + f"; {time.process_time() - start_time:.0f} s of CPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
