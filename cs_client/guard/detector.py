"""The online intrusion detector. The caller supplies flows, notices and the current time."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL, Signature
from chargefed.protocol.guard_messages import (
    MAX_OFFERED_SIGNATURES,
    LogProblem,
    Notice,
    Offer,
    Report,
)
from chargefed.protocol.network import MAX_RECORD_BYTES
from chargefed.runtime.errors import PeerError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import StationId
from chargefed.security.guard_offers import sign_offer, verify_offer
from chargefed.security.identity import PublicParameters
from chargefed.security.signing import Signer
from cs_client.guard.cases import OpenCase, update_cases
from cs_client.guard.detection.alerts import AlertAggregator, AlertEvent, list_flagged_flows
from cs_client.guard.detection.model import MAX_ALLOWLIST_SIZE, DetectionModel, scan_by_signature
from cs_client.guard.detection.signature_mining import is_applicable
from cs_client.guard.detection.training import MIN_BENIGN_FLOWS, subsample_by_label, train_model
from cs_client.guard.flows import LABEL, Flows, sample_rows
from cs_client.guard.parsers.ocpp import BUILT_IN_SIGNATURES
from cs_client.guard.parsers.reading import KnownSchemas
from cs_client.guard.peers.neighbours import AUDIT_SAMPLE_SIZE, is_false_signature
from cs_client.guard.state import load_state
from cs_client.guard.storage import GuardStore

MAX_LEARNING_FLOWS = 20_000
MAX_ACCEPTED_FLOWS = 2000
MAX_ACCEPTED_ATTACKS = 100


@dataclass(frozen=True)
class DetectorSettings:
    learning_period_s: float = 7 * 86_400
    min_learning_flows: int = 500
    audit_interval_s: float = 60
    retrain_debounce_s: float = 60
    retrain_interval_s: float = 600


class IntrusionDetector:
    def __init__(
        self,
        store: GuardStore,
        signer: Signer,
        public: PublicParameters,
        settings: DetectorSettings = DetectorSettings(),
        rng: random.Random = random.SystemRandom(),  # noqa: B008
    ) -> None:
        self.state = load_state(store.state_path)
        self.model: DetectionModel | None = None
        self._store, self._signer, self._public = store, signer, public
        self._settings, self._rng = settings, rng
        self._examples = self._dismissed = self._benign = pl.DataFrame()
        # The flows of accepted cases are stored apart, so that a withdrawal can remove them.
        self._accepted = pl.DataFrame()
        self._labels: set[str] = set()
        self._aggregator = AlertAggregator("")
        self._models: dict[str, DetectionModel] = {}
        self._model_mtimes: list[int] | None = None
        self._offer: Offer | None = None
        self._authors: dict[Offer, StationId] = {}
        self._next_audit_at = self._next_retrain_at = 0.0
        self._has_unsaved_examples = False
        self._reload_models()

    @property
    def known_schemas(self) -> KnownSchemas:
        """The required columns of each log schema that has a model or examples."""
        schemas = {
            schema: model.encoder.numeric_by_column for schema, model in self._models.items()
        }
        if self.state.log_schema and self._benign.width:
            schemas.setdefault(self.state.log_schema, Flows("", self._benign).numeric_by_column)
        return schemas

    def process_flows(self, flows: Flows, now: float) -> list[AlertEvent]:
        """Scan `flows` and return new alerts. During the learning period only signatures apply."""
        if not len(flows):
            return []
        if flows.schema != self.state.log_schema:
            self.state.log_schema, self.state.cases = flows.schema, []
            self.state.learning_started_at, self.state.learning_flow_count = None, 0
            self._reload_models(force=True)
        trusted = self.state.list_trusted_signatures(flows.schema)
        if self.model is None:
            results = scan_by_signature(flows.features, trusted)
            flagged_flows = list_flagged_flows(flows, results, None, trusted)
            self._collect_benign_flows(flows, results["verdict"] == NORMAL, now)
        else:
            admitted, provisional = self.state.neighbours.list_active_signatures()
            results = self.model.scan_flows(flows.features, trusted, admitted, provisional)
            signatures = [*trusted, *admitted, *provisional]
            flagged_flows = list_flagged_flows(flows, results, self.model, signatures)
        if flagged_flows:
            cases = self.state.cases
            update_cases(cases, flows, flagged_flows, self.model, self._benign, trusted, now)
        return self._aggregator.add_flows(flagged_flows, now)

    def apply_notice(self, notice: Notice, now: float) -> list[PeerError]:
        """Apply endorsements, decisions and offers. Return the errors of invalid offers."""
        # Decisions come first, because they depend on the signatures that raised their cases.
        self._apply_decisions(notice.decisions)
        state, previous_signatures = self.state, self._list_training_signatures()
        if list(notice.endorsed) != state.endorsed:
            state.endorsed = list(notice.endorsed)
            self._audit_endorsed_signatures()
        muted_ids = dict.fromkeys(state.muted_ids, True) | notice.mutes
        state.muted_ids = [s.id for s in self._list_expert_signatures() if muted_ids.get(s.id)]
        state.needs_retraining |= self._list_training_signatures() != previous_signatures
        self._remove_attacks(notice.withdrawn, now)
        authors, offer_errors = {}, []
        for offer in notice.offers:
            try:
                authors[offer] = self._authors.get(offer) or verify_offer(
                    offer, self._public, self._signer.identity.federation, now
                )
            except PeerError as error:
                offer_errors.append(error)
        self._authors = authors
        station_id = self._signer.identity.name
        self.state.neighbours.update_offers(
            {
                author: [s for s in offer.signatures if s.attack not in notice.withdrawn]
                for offer, author in authors.items()
                if author != station_id
            }
        )
        return offer_errors

    def run_due_tasks(self, now: float) -> list[AlertEvent]:
        """Run audits and retraining if due, and return the final alerts of expired groups."""
        self._reload_models()
        # After the clock was set back, no task is more than its interval away.
        max_delay_s = max(self._settings.retrain_interval_s, self._settings.retrain_debounce_s)
        self._next_retrain_at = min(self._next_retrain_at, now + max_delay_s)
        self._next_audit_at = min(self._next_audit_at, now + self._settings.audit_interval_s)
        if self.model and now >= self._next_audit_at:
            self._next_audit_at = now + self._settings.audit_interval_s
            self.state.neighbours.run_audits(self._benign, self._rng, now)
        if not self.state.needs_retraining:
            # Debounce retraining, because decisions usually arrive in bursts.
            self._next_retrain_at = max(
                self._next_retrain_at, now + self._settings.retrain_debounce_s
            )
        elif self.model and now >= self._next_retrain_at:
            self._train_model(now)
        return self._aggregator.add_flows([], now)

    def build_report(self, problem: LogProblem | None = None) -> Report:
        # An attack that the expert accepted without a signature is not shared.
        shareable = self._labels | {s.attack for s in self.state.endorsed}
        signatures = self.model.signatures if self.model else ()
        mined = tuple(s for s in signatures if s.attack in shareable)[:MAX_OFFERED_SIGNATURES]
        if mined != (self._offer.signatures if self._offer else ()):
            self._offer = sign_offer(self._signer, mined) if mined else None
        report = Report(
            learning=self.model is None,
            cases=tuple(case.case for case in self.state.cases),
            offer=self._offer,
            peer_audits=self.state.neighbours.get_audit_counts(),
            refused=tuple(self.state.rejected_ids),
            muted={
                s.id: s.attack
                for s in self._list_expert_signatures()
                if s.id in self.state.muted_ids
            },
            features=Flows("", self._benign).numeric_by_column,
            problem=problem,
        )
        while len(report.to_bytes()) > MAX_RECORD_BYTES and (report.cases or report.offer):
            truncation = {"cases": report.cases[:-1]} if report.cases else {"offer": None}
            report = report.model_copy(update=truncation)
        return report

    def save_state(self) -> None:
        if self._has_unsaved_examples and self.state.log_schema:
            self._store.save_examples(self.state.log_schema, self._examples)
        self._has_unsaved_examples = False
        write_atomically(self._store.state_path, self.state.model_dump_json(), secret=True)

    def _reload_models(self, *, force: bool = False) -> None:
        """Load the stored models if their files have changed, as after `guard train`."""
        if self._model_mtimes == (mtimes := self._store.get_model_mtimes()) and not force:
            return
        self._model_mtimes, self._models = mtimes, self._store.load_models()
        if not (schema := self.state.log_schema):
            return
        self.model, self._has_unsaved_examples = self._models.get(schema), False
        if self._aggregator.schema != schema:
            self._aggregator = AlertAggregator(schema)
        self._set_examples(self._store.load_examples(schema))
        self._dismissed = self._store.load_examples(f"{schema}-dismissed")
        if self._dismissed.schema != self._benign.schema:
            self._dismissed = self._benign.clear()
        self._accepted = self._store.load_examples(f"{schema}-accepted")
        if self._accepted.schema != self._examples.schema:
            self._accepted = self._examples.clear()
        columns = set(self._benign.columns)
        self.state.cases = [case for case in self.state.cases if set(case.rows[0]) == columns]
        if self.model and not self._benign.height:
            # Audits and retraining need examples, so restart the learning period.
            self.model = None
        self._audit_endorsed_signatures()

    def _set_examples(self, examples: pl.DataFrame) -> None:
        self._examples = self._benign = examples
        self._labels = _list_labels(examples)
        if examples.width:
            self._benign = examples.filter(pl.col(LABEL) == NORMAL).drop(LABEL)

    def _add_examples(self, rows: pl.DataFrame, label: str) -> None:
        labelled = rows.with_columns(pl.lit(label).alias(LABEL))
        self._set_examples(
            pl.concat([self._examples, labelled]) if self._examples.width else labelled
        )
        self._has_unsaved_examples = True

    def _collect_benign_flows(self, flows: Flows, benign: pl.Series, now: float) -> None:
        """Add the rows in `benign` to a uniform sample, and train when the learning period ends.

        The period is measured by the flows' end times, or by `now` if it has none.
        """
        times = flows.end_times
        first, last = np.quantile(times, [0.01, 0.99]) if len(times) else (now, now)
        state = self.state
        state.learning_started_at = min(state.learning_started_at or np.inf, float(first))
        rows = flows.features.filter(benign)
        state.learning_flow_count += rows.height
        keep_probability = MAX_LEARNING_FLOWS / max(state.learning_flow_count, 1)
        rows = rows.filter(
            np.random.default_rng(state.learning_flow_count).random(rows.height) < keep_probability
        )
        retained_count = max(MAX_LEARNING_FLOWS - rows.height, 0)
        self._set_examples(sample_rows(self._examples, retained_count, state.learning_flow_count))
        self._add_examples(rows, NORMAL)
        is_period_complete = last - state.learning_started_at >= self._settings.learning_period_s
        if is_period_complete and self._benign.height >= max(
            self._settings.min_learning_flows, MIN_BENIGN_FLOWS
        ):
            self._train_model(now)

    def _train_model(self, now: float) -> None:
        schema = str(self.state.log_schema)
        self._next_retrain_at = now + self._settings.retrain_interval_s
        self._set_examples(subsample_by_label(self._examples))
        self._audit_endorsed_signatures()
        examples = pl.concat([self._examples, self._accepted], how="diagonal")
        model = train_model(schema, examples, self.state.list_trusted_signatures(schema))
        self.state.needs_retraining = False
        self._install_model(
            model.allowlist_flows(self._dismissed) if self._dismissed.height else model
        )

    def _install_model(self, model: DetectionModel) -> None:
        self._has_unsaved_examples = True
        self.save_state()
        self._store.save_model(model)
        self.model = self._models[model.schema] = model
        self._model_mtimes = self._store.get_model_mtimes()

    def _list_expert_signatures(self) -> list[Signature]:
        return list(dict.fromkeys([*self.state.endorsed, *BUILT_IN_SIGNATURES]))

    def _list_training_signatures(self) -> Sequence[Signature]:
        trusted = self.state.list_trusted_signatures(str(self.state.log_schema))
        return [signature for signature in trusted if is_applicable(signature, self._benign.schema)]

    def _audit_endorsed_signatures(self) -> None:
        """Audit every endorsed signature, because the expert can enter a wrong condition."""
        sample = sample_rows(self._benign, AUDIT_SAMPLE_SIZE)
        has_enough_flows = sample.height >= MIN_BENIGN_FLOWS
        self.state.rejected_ids = [
            s.id for s in self.state.endorsed if has_enough_flows and is_false_signature(s, sample)
        ]

    def _apply_decisions(self, decisions: Mapping[str, str | None]) -> None:
        """Close the decided cases, and learn from those that no trusted signature raised."""
        decided = [case for case in self.state.cases if case.case.id in decisions]
        self.state.cases = [case for case in self.state.cases if case.case.id not in decisions]
        trusted_ids = {signature.id for signature in self._list_expert_signatures()}
        # Learning a dismissed flood as benign would hide the next one from the model.
        decided = [case for case in decided if case.signature_id not in trusted_ids]
        if not decided or (model := self.model) is None:
            return
        for case in decided:
            if attack := decisions[case.case.id]:
                self._add_accepted_flows(case, attack)
                continue
            rows = case.to_frame(self._benign.schema)
            self._add_examples(rows, NORMAL)
            model = model.allowlist_flows(rows)
            self._dismissed = pl.concat([self._dismissed, rows], how="diagonal").tail(
                MAX_ALLOWLIST_SIZE
            )
        self.state.needs_retraining = True
        self.state.neighbours.update_admitted(self._benign)
        self._store.save_examples(f"{model.schema}-dismissed", self._dismissed)
        self._install_model(model)

    def _add_accepted_flows(self, case: OpenCase, attack: str) -> None:
        rows = case.to_frame(self._benign.schema).with_columns(pl.lit(attack).alias(LABEL))
        accepted = pl.concat([self._accepted, rows], how="diagonal").tail(MAX_ACCEPTED_FLOWS)
        latest = accepted[LABEL].reverse().unique(maintain_order=True).head(MAX_ACCEPTED_ATTACKS)
        self._save_accepted(accepted.filter(pl.col(LABEL).is_in(latest.to_list())))

    def _save_accepted(self, accepted: pl.DataFrame) -> None:
        self._accepted = accepted
        self._store.save_examples(f"{self.state.log_schema}-accepted", accepted)

    def _remove_attacks(self, withdrawn: Collection[str], now: float) -> None:
        """Remove what was learnt from the `withdrawn` attacks, and retrain at once if necessary.

        An attack that the station's own labels or a built-in signature name is kept.
        """
        built_in = {signature.attack for signature in BUILT_IN_SIGNATURES}
        if _list_labels(self._accepted) & set(withdrawn):
            self._save_accepted(self._accepted.filter(~pl.col(LABEL).is_in(list(withdrawn))))
        attacks = set(withdrawn) - self._labels - built_in
        self._aggregator.discard_groups(attacks)
        self.state.cases = [case for case in self.state.cases if case.verdict not in attacks]
        for case in self.state.cases:
            if case.case.likely_attack in attacks:
                case.case = case.case.model_copy(update={"likely_attack": None})
        if self.model and attacks & {family.name for family in self.model.families}:
            self._train_model(now)


def _list_labels(examples: pl.DataFrame) -> set[str]:
    return set(examples[LABEL].unique()) if examples.width else set()
