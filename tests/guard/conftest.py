import numpy as np
import pytest

from cs_client.guard.offline import train_file
from cs_client.guard.storage import GuardStore
from csp_server.admin import provision
from csp_server.federation.state import create_initial_state
from csp_server.provider import open_provider
from csp_server.settings import Settings
from tests.guard.traffic import generate_labelled_flows
from tests.support.in_process_federation import TOY_LAYOUT


@pytest.fixture(scope="package", autouse=True)
def reduce_gan_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cs_client.guard.detection.networks.GAN_STEPS", 60)
        yield


@pytest.fixture(scope="package")
def trained_directory(tmp_path_factory, reduce_gan_steps):
    """A station directory with a model trained on floods. Copy it before modifying it."""
    station_directory = tmp_path_factory.mktemp("station")
    generate_labelled_flows(normal=1000, flood=100).write_csv(station_directory / "train.csv")
    train_file(station_directory, station_directory / "train.csv")
    return station_directory


@pytest.fixture(scope="package")
def model(trained_directory):
    return GuardStore(trained_directory).load_models()["table"]


@pytest.fixture
def provider(tmp_path):
    directory, authority = tmp_path / "provider", tmp_path / "authority"
    state = create_initial_state(np.zeros(TOY_LAYOUT.size, np.float32), TOY_LAYOUT)
    provision.create_federation(directory, authority, Settings(host="127.0.0.1"), 15, state, b"")
    with open_provider(directory) as provider:
        provision.invite_stations(provider, authority, ["north", "east", "south"], tmp_path)
        yield provider
