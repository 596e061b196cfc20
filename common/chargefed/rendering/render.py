"""HTML for the dashboard, the reports and the station's statement, with one style sheet."""

import base64
import hashlib
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from chargefed.runtime.local_time import find_zone

STYLES = Path(__file__).with_name("static") / "pages.css"
PLOTS = Path(__file__).with_name("static") / "plots.js"
PLOTLY = Path(str(files("plotly") / "package_data" / "plotly.min.js"))

MISSING_VALUE = "–"


class PageRenderer:
    """The templates of one package, with the shared ones. Every value is escaped."""

    def __init__(self, package: str) -> None:
        self._templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.PackageLoader(p) for p in (package, __package__)]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.filters |= {
            "number": format_number,
            "percent": format_percent,
            "timestamp": format_timestamp,
            "duration": format_duration,
        }
        self._templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}

    def compile_templates(self) -> None:
        """Compile all templates now instead of on first use."""
        for name in self._templates.list_templates():
            self._templates.get_template(name)

    def render(self, template: str, /, **values: Any) -> str:
        return self._templates.get_template(template).render(values)

    def render_single_file(self, template: str, /, **values: Any) -> str:
        """Render a `template` that extends `file.html`, with inline scripts allowed by hash."""
        scripts = [path.read_text(encoding="utf-8") for path in (PLOTLY, PLOTS)]
        digests = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
        return self.render(
            template,
            styles=Markup(STYLES.read_text(encoding="utf-8")),
            scripts=[Markup(script) for script in scripts],
            digests=digests,
            **values,
        )


def format_number(value: float | None, precision: int = 0) -> str:
    return MISSING_VALUE if value is None else f"{value:z,.{precision}f}"


def format_percent(value: float | None, precision: int = 0, signed: bool = False) -> str:
    return MISSING_VALUE if value is None else f"{value:{'+' * signed}z.{precision}%}"


def format_timestamp(timestamp: float | None, zone: str) -> str:
    if timestamp is None:
        return MISSING_VALUE
    return f"{datetime.fromtimestamp(timestamp, find_zone(zone)):%Y-%m-%d %H:%M}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING_VALUE
    for unit, length in (("days", 86_400), ("h", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(0, seconds) / 60:.0f} min"
