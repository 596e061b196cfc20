"""The parts of the station's options file and 0.1.0's cache key that the reader defines."""

import pytest

from chargefed.demand.options import ReadOptions

DEFAULT_KEY = (
    '{"columns":{},"kind":null,"unit":null,"duration_unit":null,"date_order":null,'
    '"swapped_dates":null,"data_timezone":null,"site_per_file":false,"max_session_kwh":null}'
)
NON_DEFAULT_KEY = (
    '{"columns":{"site":"Πού","kwh":""},"kind":"sessions","unit":"wh","duration_unit":"min",'
    '"date_order":"day-first","swapped_dates":false,"data_timezone":"UTC","site_per_file":true,'
    '"max_session_kwh":300.0}'
)


def test_default_options_have_the_version_1_cache_key():
    assert ReadOptions().to_cache_key() == DEFAULT_KEY


@pytest.mark.parametrize("key", [DEFAULT_KEY, NON_DEFAULT_KEY])
def test_stored_options_load_and_keep_their_cache_key(key):
    assert ReadOptions.model_validate_json(key).to_cache_key() == key


def test_added_field_changes_the_cache_key_only_when_it_is_not_default():
    class ExtendedOptions(ReadOptions):
        sheet: str | None = None

    assert ExtendedOptions().to_cache_key() == DEFAULT_KEY
    assert ExtendedOptions(sheet="June").to_cache_key() == DEFAULT_KEY[:-1] + ',"sheet":"June"}'
