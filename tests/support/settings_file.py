"""Editing a settings file that may already have the tables that a test sets."""

import json
import tomllib


def merge_settings(path, settings):
    """Apply `settings`, a dictionary of values and of flat tables, to the TOML file at `path`."""
    merged = tomllib.loads(path.read_text())
    for key, value in settings.items():
        merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value

    def format_values(values):
        return "".join(
            f"{key} = {json.dumps(value, default=str)}\n"
            for key, value in values.items()
            if not isinstance(value, dict)
        )

    def format_tables(values, prefix=""):
        return "".join(
            f"[{prefix}{key}]\n{format_values(table)}{format_tables(table, f'{prefix}{key}.')}"
            for key, table in values.items()
            if isinstance(table, dict)
        )

    path.write_text(format_values(merged) + format_tables(merged))
