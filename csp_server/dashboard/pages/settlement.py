"""The values of the Settlement page."""

from datetime import timedelta

from csp_server.admin import settlement_service
from csp_server.admin.settlement_import import list_refused_files
from csp_server.dashboard.request_context import RequestContext, Values
from csp_server.dashboard.settlement_plots import build_day_figure, build_month_figure
from csp_server.storage.settlement import list_imported_files

FILE_FIELDS = "path", "imported_at", "first_start", "last_end", "error", "warning"


def build_settlement_page(context: RequestContext) -> Values:
    """The query's `day` is plotted, and by default the month's latest settled day."""
    query, provider, db, first_day = context.query, context.provider, context.db, context.month
    report = settlement_service.load_month(provider, db, first_day)
    selected = max(
        (day for day in report.days if day.position_source or day.has_meter),
        key=lambda day: (day.day == query.day, day.state == "settled", day.has_meter, day.day),
        default=None,
    )
    files = [
        {name: getattr(file, name) for name in FILE_FIELDS}
        for file in list_imported_files(db).values()
    ]
    return {
        **{key: value for key, value in report.values.items() if key != "format"},
        "previous_month": f"{first_day - timedelta(days=1):%Y-%m}",
        "next_month": f"{settlement_service.get_next_month(first_day):%Y-%m}",
        "selected_day": selected and selected.day.isoformat(),
        "refused_files": list_refused_files(db),
        "files": query.paginate(files),
        "figures": {
            "month": build_month_figure(report.values["days"]),
            "day": selected and build_day_figure(selected),
        },
    }
