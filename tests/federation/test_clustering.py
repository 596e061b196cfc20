import numpy as np
import pytest

from csp_server.federation.round import build_task, get_published_model, remove_station


def build_clustered_updates(harness, centres, sizes, **options):
    """Build updates with equal contributions from their cluster's centre and from noise."""
    return [
        harness.build_update(f"{group}-{i}", centre + harness.sample_direction(), **options)
        for group, (centre, size) in enumerate(zip(centres, sizes, strict=True))
        for i in range(size)
    ]


def list_cluster_members(harness):
    members_by_cluster = {}
    for name, member in harness.state.members.items():
        members_by_cluster.setdefault(member.cluster, []).append(name[0])
    return sorted("".join(names) for names in members_by_cluster.values())


@pytest.mark.parametrize("sizes", [(4, 4), (5, 12), (6, 6, 6), (5, 7, 9, 6), (150, 60, 90)])
def test_synthetic_clusters_are_recovered(create_harness, sizes):
    harness = create_harness()

    harness.close_round(
        *build_clustered_updates(harness, [harness.sample_direction() for _ in sizes], sizes)
    )

    assert list_cluster_members(harness) == [str(group) * size for group, size in enumerate(sizes)]


@pytest.mark.parametrize("size", [8, 12, 30, 300])
def test_uniform_fleet_stays_one_cluster(create_harness, size):
    for seed in range(10):
        harness = create_harness()
        harness.generator = np.random.default_rng(seed)

        harness.close_round(*build_clustered_updates(harness, [harness.sample_direction()], [size]))

        assert len(harness.state.models.current) == 1


def test_outliers_below_min_cluster_size_form_no_cluster(create_harness):
    harness = create_harness()

    harness.close_round(
        *build_clustered_updates(
            harness, [harness.sample_direction(), harness.sample_direction()], (12, 3)
        )
    )

    assert min(map(len, list_cluster_members(harness))) >= harness.policy.min_cluster_size


def test_clusters_have_separate_models_and_new_station_joins_nearest(create_harness):
    harness = create_harness(rounds=3)
    centres = [harness.sample_direction(), harness.sample_direction()]
    harness.close_round(*build_clustered_updates(harness, centres, (5, 5)))
    assert (
        build_task(harness.state, "0-0", harness.policy).weights
        is build_task(harness.state, "0-1", harness.policy).weights
    )
    assert not get_published_model(harness.state, "1-0").any()

    harness.close_round(*build_clustered_updates(harness, centres, (6, 6)))
    harness.close_round(*build_clustered_updates(harness, centres[::-1], (1, 0)))

    assert list_cluster_members(harness) == ["000000", "111111"]
    model_difference = get_published_model(harness.state, "0-5") - get_published_model(
        harness.state, "1-5"
    )
    assert np.corrcoef(model_difference, centres[0] - centres[1])[0, 1] > 0.8


def test_clustering_requires_enough_stations_and_ignores_small_samples(create_harness):
    harness = create_harness()
    centres = [harness.sample_direction(), harness.sample_direction()]
    harness.close_round(*build_clustered_updates(harness, centres, (2, 2)))
    harness.close_round(*build_clustered_updates(harness, centres, (5, 5), examples=50))
    assert len(list_cluster_members(harness)) == 1

    harness.close_round(*build_clustered_updates(harness, centres, (5, 5)))

    assert list_cluster_members(harness) == ["00000", "11111"]


def test_cluster_that_shrinks_to_one_station_does_not_expose_it(create_harness):
    harness = create_harness(rounds=40)
    centres = [harness.sample_direction(), harness.sample_direction()]
    harness.close_round(*build_clustered_updates(harness, centres, (4, 8)))
    for i in (1, 2, 3):
        harness.state = remove_station(harness.state, f"0-{i}")

    other_updates, before = build_clustered_updates(harness, centres, (0, 8)), harness.state
    outcomes = []
    for _ in range(2):
        harness.state = before
        harness.close_round(harness.build_update("0-0"), *other_updates)
        outcomes.append(harness.state.models.current)

    # The single station affects its cluster's model only by its weight in the whole fleet.
    influence = (
        np.linalg.norm(outcomes[0][1] - outcomes[1][1]) / harness.policy.server_learning_rate
    )
    assert (
        0 < influence < 0.2 * np.linalg.norm(harness.build_update("0-0").dequantize(harness.layout))
    )


def test_clusters_persist_after_unpublished_campaign(create_harness):
    harness = create_harness(rounds=2)
    centres = [harness.sample_direction(), harness.sample_direction()]
    harness.close_round(*build_clustered_updates(harness, centres, (4, 4), loss=1))
    assert not harness.close_round(
        *build_clustered_updates(harness, centres, (4, 4), loss=2)
    ).promoted

    harness.begin_campaign(1)
    harness.close_round(*build_clustered_updates(harness, centres, (4, 4)))

    assert len(harness.state.published.models) == 3
    assert not np.array_equal(
        get_published_model(harness.state, "0-0"), get_published_model(harness.state, "1-0")
    )
