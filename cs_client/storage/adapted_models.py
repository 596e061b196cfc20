"""`model.safetensors`: the private adaptation of every site, in one file.

Version 2 has one byte array per site, named by the hash of the site's name and holding a
serialized `SiteModel`. Version 1 was the `SiteModel` of the station's only site.
"""

from collections.abc import Collection, Mapping

import numpy as np

from chargefed.forecasting.model import SiteModel
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.serialization import dump_arrays, load_arrays, parse_safetensors
from cs_client.storage.privacy_directories import hash_site_name

_FORMAT_VERSION = 2
_DESCRIPTION = "the sites' model"


def dump_adapted_models(models: Mapping[SiteId, SiteModel]) -> bytes:
    arrays = {
        hash_site_name(site_id): np.frombuffer(model.to_bytes(), np.uint8)
        for site_id, model in models.items()
    }
    return dump_arrays(arrays, _FORMAT_VERSION)


def parse_adapted_models(content: bytes, site_ids: Collection[SiteId]) -> dict[SiteId, SiteModel]:
    """Return the models of those `site_ids` that have one."""
    if "weights" in parse_safetensors(content, _DESCRIPTION):
        # Version 1 does not name its site.
        return dict.fromkeys(site_ids, SiteModel.from_bytes(content)) if len(site_ids) == 1 else {}
    arrays = load_arrays(content, _DESCRIPTION, _FORMAT_VERSION, {})
    return {
        site_id: SiteModel.from_bytes(array.tobytes())
        for site_id in site_ids
        if (array := arrays.get(hash_site_name(site_id))) is not None
    }
