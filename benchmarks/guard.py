"""Measure the guard on labelled flows: python benchmarks/guard.py FLOWS_DIRECTORY [PART]...

Parts are detection, rivals, ablation, drift-selection, drift, speed, liars and game; by default all
of them. The baselines in `rivals` need the `bench` extra. Times are CPU seconds of one thread.
"""

# ruff: noqa: E402
import os

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ[variable] = "1"

import gzip
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import guard_drift
import guard_trust
import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL
from cs_client.guard.detection.training import AblationFlags, train_model
from cs_client.guard.flows import LABEL, Flows, apply_signed_log
from cs_client.guard.parsers.reading import read_flows

DATASETS = ("ocpp", "nsl-kdd")


def load_training_file(directory: Path, name: str) -> pl.DataFrame:
    flows = read_flows(directory / f"{name}-train.csv.gz", {})
    return flows.features.with_columns(flows.labels)


@cache
def load_dataset(directory: Path, name: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    train = load_training_file(directory, name)
    columns = Flows("table", train.drop(LABEL)).numeric_by_column
    test = read_flows(directory / f"{name}-test.csv.gz", {"table": columns})
    return train, test.features.with_columns(test.labels)


def compute_macro_f1(truth: np.ndarray, verdicts: np.ndarray) -> float:
    pairs = [(truth == label, verdicts == label) for label in set(truth)]
    return float(np.mean([2 * (t & v).sum() / (t.sum() + v.sum()) for t, v in pairs]))


def compute_recall_at_one_percent(truth: np.ndarray, scores: np.ndarray, family: str) -> float:
    """Return the recall of `family` at the score that 1% of benign test flows exceed."""
    threshold = np.quantile(scores[truth == NORMAL], 0.99, method="higher")
    return float(np.mean(scores[truth == family] > threshold))


def evaluate_detector(
    title: str, train: pl.DataFrame, test: pl.DataFrame, detect, with_f1=True
) -> None:
    """Exclude each family in turn. `detect(train, test)` returns verdicts and scores."""
    truth = test[LABEL].to_numpy()
    f1_text = f"{compute_macro_f1(truth, detect(train, test)[0]):.3f}" if with_f1 else "    -"
    families = sorted(set(truth) - {NORMAL})
    curve_recalls, default_recalls, false_alarm_rates = [], [], []
    for family in families:
        verdicts, scores = detect(train.filter(pl.col(LABEL) != family), test)
        curve_recalls.append(compute_recall_at_one_percent(truth, scores, family))
        default_recalls.append(np.mean(verdicts[truth == family] != NORMAL))
        false_alarm_rates.append(np.mean(verdicts[truth == NORMAL] != NORMAL))
    family_text = " ".join(
        f"{f} {c:.2f}/{d:.2f}"
        for f, c, d in zip(families, curve_recalls, default_recalls, strict=True)
    )
    print(
        f"  {title:26} F1 {f1_text}  left out: curve {np.mean(curve_recalls):.3f}, default "
        f"{np.mean(default_recalls):.3f} at {np.mean(false_alarm_rates):.2%} false alarms "
        f"(worst {max(false_alarm_rates):.2%})  [{family_text}]",
        flush=True,
    )


def create_guard_detector(flags: AblationFlags, seed: int = 0):
    def detect(train, test):
        results = train_model("table", train, flags=flags, seed=seed).scan_flows(test)
        return results["verdict"].to_numpy(), results["score"].to_numpy()

    return detect


def measure_detection(directory: Path) -> None:
    for name in DATASETS:
        print(name)
        for seed in range(3):
            evaluate_detector(
                f"guard, seed {seed}",
                *load_dataset(directory, name),
                create_guard_detector(AblationFlags(), seed),
            )


def measure_ablation(directory: Path) -> None:
    variants = {
        "no signature generator": AblationFlags(generator=False),
        "no attack discriminator": AblationFlags(classifier=False),
        "no GAN": AblationFlags(gan=False),
        "no adversarial training": AblationFlags(adversarial=False),
        "no nearest neighbour": AblationFlags(nearest_neighbour=False),
        "no feature bounds": AblationFlags(bounds=False),
    }
    for name in DATASETS:
        print(name)
        for title, flags in variants.items():
            evaluate_detector(title, *load_dataset(directory, name), create_guard_detector(flags))


def measure_baselines(directory: Path) -> None:
    """Use min-max scaled logarithms, one-hot categories and thresholds for 1% false alarms."""
    from lightgbm import LGBMClassifier
    from sklearn.ensemble import IsolationForest
    from sklearn.neighbors import NearestNeighbors
    from sklearn.neural_network import MLPRegressor

    def fit_isolation_forest(benign):
        model = IsolationForest(random_state=0).fit(benign)
        return lambda flows: -model.score_samples(flows)

    def fit_nearest_neighbours(benign):
        model = NearestNeighbors(n_neighbors=5).fit(benign)
        return lambda flows: model.kneighbors(flows)[0].mean(axis=1)

    def fit_autoencoder(benign):
        model = MLPRegressor(hidden_layer_sizes=(64, 8, 64), random_state=0, tol=1e-6)
        with warnings.catch_warnings(action="ignore"):
            model.set_params(max_iter=max(40, 200_000 // len(benign))).fit(benign, benign)
        return lambda flows: ((model.predict(flows) - flows) ** 2).sum(axis=1)

    def build_matrices(train, test):
        combined = pl.concat([train, test]).drop(LABEL).to_dummies(pl.selectors.string())
        values, labels = apply_signed_log(combined.to_numpy()), train[LABEL].to_numpy()
        benign = values[: train.height][labels == NORMAL]
        values = (values - benign.min(axis=0)) / np.where((s := np.ptp(benign, axis=0)) > 0, s, 1)
        is_validation = (labels == NORMAL) & (np.random.default_rng(0).random(train.height) < 0.3)
        return values[: train.height], labels, is_validation, values[train.height :]

    def create_unsupervised_detector(fit):
        cached_result = []  # Trained on benign flows only, so independent of the excluded family.

        def detect(train, test):
            if not cached_result:
                values, labels, is_validation, scanned = build_matrices(train, test)
                score = fit(values[(labels == NORMAL) & ~is_validation])
                scores = score(scanned)
                flagged = scores > np.quantile(score(values[is_validation]), 0.99)
                cached_result.extend([np.where(flagged, "unknown", NORMAL), scores])
            return cached_result

        return detect

    def detect_with_lightgbm(train, test):
        values, labels, is_validation, scanned = build_matrices(train, test)
        model = LGBMClassifier(n_jobs=1, verbose=-1, reg_lambda=1).fit(
            values[~is_validation], labels[~is_validation]
        )
        benign = list(model.classes_).index(NORMAL)
        return model.predict(scanned), 1 - model.predict_proba(scanned)[:, benign]

    for name in DATASETS:
        print(name)
        for title, fit in [
            ("isolation forest", fit_isolation_forest),
            ("nearest neighbours", fit_nearest_neighbours),
            ("autoencoder", fit_autoencoder),
        ]:
            evaluate_detector(
                title,
                *load_dataset(directory, name),
                create_unsupervised_detector(fit),
                with_f1=False,
            )
        evaluate_detector("LightGBM", *load_dataset(directory, name), detect_with_lightgbm)


def measure_speed(directory: Path) -> None:
    """Time the commands, including start-up and parsing, and then the model in memory."""

    def measure_command_cpu_s(*arguments: object) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "cs_client", "guard", *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    from cs_client.guard.storage import GuardStore

    for name in DATASETS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            station, scan_path = Path(temporary_directory), Path(temporary_directory, "big.csv")
            train_s = measure_command_cpu_s("train", station, directory / f"{name}-train.csv.gz")
            text = gzip.decompress((directory / f"{name}-test.csv.gz").read_bytes())
            header, _, body = text.partition(b"\n")
            repeats = 1_000_000 // body.count(b"\n")
            scan_path.write_bytes(header + b"\n" + body * repeats)
            scan_s = measure_command_cpu_s(
                "scan", station, scan_path, "--out", station / "verdicts.csv"
            )
            model, test = (
                GuardStore(station).load_models()["table"],
                load_dataset(directory, name)[1],
            )
        flows, start = pl.concat([test] * (repeats // 5), rechunk=True), time.process_time()
        model.scan_flows(flows)
        in_memory_rate = flows.height / (time.process_time() - start)
        print(
            f"  {name}: training {train_s:.1f} s; scanning {repeats * test.height:,} flows "
            f"{scan_s:.1f} s, {repeats * test.height / scan_s:,.0f} flows/s by command, "
            f"{in_memory_rate:,.0f} in memory"
        )


PARTS = {
    "detection": measure_detection,
    "rivals": measure_baselines,
    "ablation": measure_ablation,
    "drift-selection": lambda directory: guard_drift.select_tolerance(
        load_training_file(directory, "ocpp-drift")
    ),
    "drift": lambda directory: guard_drift.measure_drift(*load_dataset(directory, "ocpp-drift")),
    "speed": measure_speed,
    "liars": lambda directory: guard_trust.measure_peer_audits(*load_dataset(directory, "ocpp")),
    "game": lambda _: guard_trust.measure_audit_game(),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[2:] or PARTS:
        wall, cpu = time.perf_counter(), time.process_time()
        print(f"== {part}")
        PARTS[part](Path(sys.argv[1]))
        print(f"({time.process_time() - cpu:.0f} s CPU, {time.perf_counter() - wall:.0f} s wall)")
