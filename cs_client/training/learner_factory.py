"""Creating the learner for a privacy policy."""

from chargefed.runtime.identifiers import StationId
from cs_client.privacy.budget import PrivacyBudget
from cs_client.privacy.ledger_location import IN_MEMORY, LedgerLocation
from cs_client.privacy.noise import NoiseSource, SecureNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.privacy.row_ledger import RowPrivacyLedger
from cs_client.training.learner import Learner
from cs_client.training.private_learner import PrivateLearner


def open_learner(station_id: StationId, policy: PrivacyPolicy, location: LedgerLocation) -> Learner:
    """Create a deployed site's learner, with secure noise and persistent privacy accounting."""
    return create_learner(station_id, noise=SecureNoise(), policy=policy, location=location)


def create_learner(
    station_id: StationId,
    *,
    noise: NoiseSource,
    policy: PrivacyPolicy,
    location: LedgerLocation = IN_MEMORY,
) -> Learner:
    if policy.differential:
        budget = PrivacyBudget(policy.differential, location)
        return PrivateLearner(station_id, noise=noise, policy=policy, budget=budget)
    return Learner(station_id, noise=noise, policy=policy, ledger=RowPrivacyLedger(location))
