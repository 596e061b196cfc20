"""The differential-privacy budget, accounted per block of days.

Gaussian mechanisms compose exactly: their precisions, (sensitivity / noise)², add. The file stores
that sum for each block, so it remains valid when epsilon or delta changes.
"""

import json
import math
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from chargefed.runtime.errors import ChargefedError, InputError, format_validation_error
from chargefed.runtime.files import write_atomically
from chargefed.runtime.formats import migrate_format
from cs_client.privacy.ledger_location import BUDGET_FILE, IN_MEMORY, LedgerLocation
from cs_client.privacy.policy import DifferentialPrivacy, PrivacyPolicy

BLOCK_DAYS = 28

_FORMAT_VERSION = 1
_ROUNDING_MARGIN = 1 + 1e-9


class _BudgetFile(BaseModel):
    """The stored schema. Its field names are the JSON keys, and both are required."""

    version: int
    precision: dict[date, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


def validate_privacy_support(policy: PrivacyPolicy) -> None:
    """Raise InputError if `policy` enables differential privacy and its accountant is missing."""
    if policy.differential:
        _import_accountant()


class PrivacyBudget:
    """One site's budget. Blocks are identified by their first day."""

    def __init__(self, settings: DifferentialPrivacy, location: LedgerLocation = IN_MEMORY) -> None:
        self._accountant = _import_accountant()
        self._location, self._settings = location, settings
        sigma = _calibrate_noise(settings.epsilon, settings.delta)
        single_round_multiplier = sigma * _ROUNDING_MARGIN
        self._max_precision = _ROUNDING_MARGIN / single_round_multiplier**2
        self.noise_multiplier: float = single_round_multiplier * math.sqrt(settings.rounds)
        self._spent: dict[date, float] = {}
        self._last_spent_day = location.find_last_spent_day()
        self._load_spent_precision()

    def charge_round(self, blocks: Iterable[date]) -> list[date]:
        """Durably charge one round to each of `blocks` with enough budget, and return those.

        Call this before training, so that a crash can waste budget but cannot exceed it.
        """
        cost = self.noise_multiplier**-2
        paths = self._location.list_output_files(BUDGET_FILE)
        with FileLock(f"{paths[0]}.lock") if paths else nullcontext():
            spent = self._load_spent_precision()
            charged = {
                block: total
                for block in blocks
                if (total := spent.get(block, 0) + cost) <= self._max_precision
                and block + timedelta(days=BLOCK_DAYS) > self._last_spent_day
            }
            self._spent = spent | charged
            for path in paths if charged else ():
                document = _BudgetFile(version=_FORMAT_VERSION, precision=self._spent)
                write_atomically(path, document.model_dump_json(indent=1), secret=True)
        return list(charged)

    def compute_spent_epsilons(self) -> dict[date, float]:
        """Return the epsilon that each block has spent, at the configured delta."""
        delta = self._settings.delta
        return {
            block: float(self._accountant.get_epsilon_gaussian(precision**-0.5, delta))
            for block, precision in self._load_spent_precision().items()
            if precision
        }

    def _load_spent_precision(self) -> dict[date, float]:
        if paths := self._location.list_existing_files(BUDGET_FILE):
            spent: dict[date, float] = {}
            for path in paths:
                for block, precision in _load_budget_file(path).items():
                    spent[block] = max(precision, spent.get(block, 0))
            self._spent = spent
        return self._spent


def _load_budget_file(path: Path) -> dict[date, float]:
    try:
        document = json.loads(path.read_bytes())
        if isinstance(document, dict):
            document = migrate_format(str(path), document, document.get("version"), _FORMAT_VERSION)
        return _BudgetFile.model_validate(document).precision
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise ChargefedError(
            f"{path} is damaged ({cause}), so the spent privacy budget is unknown; "
            "restore the file, or delete it to reset the budget"
        ) from error


@cache
def _calibrate_noise(epsilon: float, delta: float) -> float:
    """Return the noise multiplier with which a single round spends `epsilon` and `delta`."""
    return _import_accountant().get_sigma_gaussian(epsilon, delta)


def _import_accountant() -> ModuleType:
    # Deferred because it imports most of SciPy, and is not installed on Python 3.15.
    try:
        import dp_accounting
    except ImportError as error:
        raise InputError(
            "[privacy.differential] requires the dp-accounting package, which cannot be imported "
            f"on this Python {sys.version_info.major}.{sys.version_info.minor} ({error}); its "
            "dependency dm-tree has no build for Python 3.15, so install Chargefed on Python 3.14"
        ) from error
    return dp_accounting
