"""State-changing actions. Each calls the same function as the corresponding command."""

from collections.abc import Callable, Mapping

from chargefed.runtime.identifiers import StationId
from csp_server.admin import alert_review, operations, rewards, settlement_import, sizes
from csp_server.provider import Provider

Form = Mapping[str, str]


def revoke_station(provider: Provider, actor: str, _: Form, name: StationId) -> None:
    operations.revoke_station(provider, name, actor)


def reinstate_station(provider: Provider, actor: str, _: Form, name: StationId) -> None:
    operations.reinstate_station(provider, name, actor)


def accept_size(provider: Provider, actor: str, _: Form, name: StationId) -> None:
    sizes.accept_size(provider, name, actor)


def redeem_award(provider: Provider, actor: str, form: Form, name: StationId) -> None:
    kwh = rewards.parse_amount(form.get("kwh", ""))
    rewards.redeem_award(provider, name, kwh, form.get("reference", ""), actor)


def withdraw_file(provider: Provider, actor: str, form: Form) -> None:
    settlement_import.withdraw_file(provider, form.get("path", ""), actor)


def accept_case(provider: Provider, actor: str, form: Form, name: StationId, case: str) -> None:
    # Only a request without the field takes the proposal. An empty field means no signature.
    conditions = None
    if "conditions" in form:
        conditions = [line.strip() for line in form["conditions"].splitlines() if line.strip()]
    attack = form.get("attack", "").strip() or None
    alert_review.accept_case(
        provider, f"{name}:{case}", attack=attack, conditions=conditions, actor=actor
    )


def dismiss_case(provider: Provider, actor: str, _: Form, name: StationId, case: str) -> None:
    alert_review.dismiss_case(provider, f"{name}:{case}", actor=actor)


def endorse_signature(provider: Provider, actor: str, _: Form, signature: str) -> None:
    alert_review.endorse_signature(provider, signature, actor=actor)


def withdraw_signature(provider: Provider, actor: str, _: Form, signature: str) -> None:
    alert_review.withdraw_signature(provider, signature, actor=actor)


def mute_signature(provider: Provider, actor: str, _: Form, name: StationId, case: str) -> None:
    alert_review.dismiss_case(provider, f"{name}:{case}", mute=True, actor=actor)


def unmute_signature(
    provider: Provider, actor: str, _: Form, name: StationId, signature: str
) -> None:
    alert_review.unmute_signature(provider, name, signature, actor=actor)


# Each action's path, its function, and the page that a browser is then redirected to.
ROUTES: list[tuple[str, Callable[..., None], str]] = [
    ("/stations/{name}/revoke", revoke_station, "/stations/{name}"),
    ("/stations/{name}/reinstate", reinstate_station, "/stations/{name}"),
    ("/stations/{name}/accept-size", accept_size, "/stations/{name}"),
    ("/stations/{name}/redeem", redeem_award, "/stations/{name}"),
    ("/settlement/withdraw", withdraw_file, "/settlement"),
    ("/guard/cases/{name}/{case}/accept", accept_case, "/guard"),
    ("/guard/cases/{name}/{case}/dismiss", dismiss_case, "/guard"),
    ("/guard/cases/{name}/{case}/mute", mute_signature, "/guard"),
    ("/guard/mutes/{name}/{signature}/unmute", unmute_signature, "/guard"),
    ("/guard/signatures/{signature}/endorse", endorse_signature, "/guard"),
    ("/guard/signatures/{signature}/withdraw", withdraw_signature, "/guard"),
]
