"""The values of the Rewards page."""

from csp_server.admin.rewards import list_month_totals
from csp_server.dashboard.request_context import RequestContext, Values
from csp_server.storage import ledger


def build_rewards_page(context: RequestContext) -> Values:
    balances, policy = ledger.list_balances(context.db), context.provider.settings.federation
    matching = [balance for balance in balances if context.query.matches(balance.station)]
    rows = [
        {
            "station": balance.station,
            "campaigns": balance.campaigns,
            "kwh": balance.awarded_kwh,
            "settled_at": balance.settled_at,
            "redeemed_kwh": balance.redeemed_kwh,
            "balance_kwh": balance.balance_kwh,
        }
        for balance in sorted(matching, key=lambda balance: -balance.awarded_kwh)
    ]
    return {
        "total_kwh": sum(balance.awarded_kwh for balance in balances),
        "redeemed_kwh": sum(balance.redeemed_kwh for balance in balances),
        "balance_kwh": sum(balance.balance_kwh for balance in balances),
        "last_settled_at": max((balance.settled_at or 0 for balance in balances), default=None),
        "rate_kwh": policy.reward_kwh,
        "budget_kwh": policy.budget_kwh,
        "budget_share": policy.budget_share,
        "months": list_month_totals(context.db, context.zone)[::-1],
        "stations": context.query.paginate(rows),
    }
