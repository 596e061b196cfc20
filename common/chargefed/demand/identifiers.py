"""Checks that keep driver and card identifiers out of the records."""

import re

import polars as pl

from chargefed.demand.records import DAY, Floats
from chargefed.demand.vocabulary import normalize_header, tokenize_header
from chargefed.runtime.errors import InputError
from chargefed.tables.table import Table

SAMPLE_SIZE = 5000
MAX_REUSED_SHARE = 0.1
MIN_CARD_LENGTH = 4

_ROW_NUMBER_HEADER = re.compile(r"(charg(e|ing))?(id|uuid|pk|nr|no|num(ber|mer|ero)?|ref(erence)?)")
# An RFID UID of 4, 7 or 10 bytes, a contract id (eMAID), or an email address.
_CREDENTIAL = (
    r"(?i)^([0-9a-f]{8}|[0-9a-f]{14}|[0-9a-f]{20}|([0-9a-f]{2}[: ]){3,}[0-9a-f]{2}"
    r"|[a-z]{2}[-*]?\w{3}[-*]?c\w{8}([-*]?\w)?|\S+@\S+\.\w+)$"
)
_PLACEHOLDER = r"(?i)^(unknown|none|null|default|other|n/a|\d{1,7})$"


def is_personal_header(header: str) -> bool:
    return bool(tokenize_header(header) & {"person", "card"})


def is_session_id_header(header: str) -> bool:
    """Return whether `header` names a session's number. "Identifier" may name a card."""
    return not is_personal_header(header) and (
        "session" in tokenize_header(header)
        or bool(_ROW_NUMBER_HEADER.fullmatch(normalize_header(header)))
    )


def holds_credentials(ids: pl.Series, chargers: pl.Series | None, starts: Floats) -> bool:
    """Return whether the session `ids` look like cards, or recur on several days as cards do."""
    rows = pl.DataFrame({"id": ids.head(SAMPLE_SIZE), "day": starts[:SAMPLE_SIZE] // DAY})
    id_column = pl.col("id")
    # A charger's own counter repeats between chargers.
    charger = pl.lit(None if chargers is None else chargers.head(SAMPLE_SIZE), pl.String)
    rows = rows.with_columns(scope=pl.when(id_column.str.contains(r"^\d{1,7}$")).then(charger))
    rows = rows.drop_nulls("id")
    is_reused = pl.col("day").n_unique().over("id", "scope") > 1
    is_credential = id_column.str.contains(_CREDENTIAL) & id_column.str.contains(r"\D")
    reused_count, credential_count = rows.select(is_reused.sum(), cards=is_credential.sum()).row(0)
    return bool(reused_count > MAX_REUSED_SHARE * rows.height or credential_count > rows.height / 2)


def mask_personal_cells(table: Table, ids: pl.Series) -> pl.Series:
    """Replace with null each of `ids` that contains a driver or card identifier of its row."""
    for header in filter(is_personal_header, table.columns):
        cells = table.frame[header].str.to_uppercase()
        upper = ids.str.to_uppercase()
        length = cells.str.len_chars()
        is_personal = (length >= MIN_CARD_LENGTH) & (upper == cells) | (
            length >= 2 * MIN_CARD_LENGTH
        ) & pl.select(pl.lit(upper).str.contains(pl.lit(cells), literal=True)).to_series()
        ids = ids.set(is_personal.fill_null(False), None)
    return ids


def check_column_order(table: Table, retained_headers: list[str]) -> None:
    """Raise InputError if a retained column and a card column trade values between rows."""
    for card_header in table.columns:
        if "card" not in tokenize_header(card_header):
            continue
        cards = table.frame[card_header]
        for header in retained_headers:
            cells = table.frame[header]
            if header == card_header:
                raise InputError(
                    f"{table.path}, column {header!r} identifies cards, which are never stored; "
                    "choose another column"
                )
            # A charger without authorisation reports its own name as the card.
            values = cards.filter(~cards.is_in(cards.filter(cards == cells).implode())).unique()
            values = values.filter(
                (values.str.len_chars() >= MIN_CARD_LENGTH) & ~values.str.contains(_PLACEHOLDER)
            )
            if cells.is_in(values.implode()).any():
                raise InputError(
                    f"{table.path} has the same values in columns {header!r} and {card_header!r}, "
                    "so the order of its columns changes between rows; export it again"
                )
