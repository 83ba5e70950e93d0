"""Clustering, routing and the novelty radius, on every available device."""

from typing import NamedTuple

import pytest
import torch
from fixtures.precisions import DEVICES
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.routing.clustering import MAX_CENTROIDS, fit_centroids
from sprompts.routing.router import NOT_FORCED, Router


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return torch.device(request.param)


def generate_points(count, seed, shift=0.0):
    return shift + torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))


class Route(NamedTuple):
    session_id: int
    distance: float
    novelty: float


def find_routes(centroid_sets, points, device, forced_indices=None):
    forced_indices = torch.tensor(forced_indices or [NOT_FORCED] * len(points), device=device)
    return Router(list(centroid_sets.values()), device).find_routes(points.float().to(device), forced_indices)


def route_points(centroid_sets, points, device):
    routes = find_routes(centroid_sets, points, device)
    session_ids = [list(centroid_sets)[index] for index in routes.session_indices[:, 0]]
    return [
        Route(session_id, distance, distance / float(centroid_sets[session_id].radius))
        for session_id, distance in zip(session_ids, routes.distances.tolist(), strict=True)
    ]


def test_route_has_the_minimum_l1_distance(device):
    session_ids = [8, 3, 5]
    centroid_sets = {seed: fit_centroids(generate_points(60, seed), device) for seed in session_ids}
    queries = generate_points(200, 9)
    distances = torch.stack(
        [torch.cdist(queries, centroids.float(), p=1).amin(1) for centroids, _, _ in centroid_sets.values()]
    )
    routes = route_points(centroid_sets, queries, device)
    assert [route.session_id for route in routes] == [session_ids[index] for index in distances.argmin(0)]
    assert [route.distance for route in routes] == pytest.approx(distances.amin(0).tolist(), rel=1e-4)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    first_count=st.integers(5, 80),
    later_counts=st.lists(st.integers(1, 40), max_size=4),
    outlier_count=st.integers(0, 4),
)
def test_every_centroid_averages_at_least_five_images(device, first_count, later_counts, outlier_count):
    features = generate_points(first_count, 0)
    features[:outlier_count] *= 100
    centroid_set = fit_centroids(features, device)
    for seed, count in enumerate(later_counts, 1):
        centroid_set = fit_centroids(generate_points(count, seed, shift=seed), device, previous=centroid_set)
    assert centroid_set.member_counts.min() >= 5
    assert len(centroid_set.centroids) <= MAX_CENTROIDS
    assert centroid_set.member_counts.sum() == first_count + sum(
        count for count in later_counts if count >= 5
    )


def test_only_sessions_within_the_distance_margin_are_neighbors(device):
    centroid_sets = {
        session_id: fit_centroids(torch.full((5, 1), position), device)
        for session_id, position in enumerate([40.0, -43.0, 47.0, 40.0])
    }
    routes = find_routes(centroid_sets, torch.tensor([[0], [0], [-43]]), device, [NOT_FORCED, 2, NOT_FORCED])
    assert routes.session_indices[0].tolist() == [0, 3, 1]
    assert routes.session_indices[:, 0].tolist() == [0, 2, 1]
    assert routes.distances.tolist() == [40, 47, 0]
    torch.testing.assert_close(routes.weights.cpu(), torch.tensor([[1, 1, 0.25], [1, 0, 0], [1, 0, 0]]))


def test_padding_of_a_session_with_fewer_centroids_is_never_nearest(device):
    centroid_sets = {
        0: fit_centroids(generate_points(5, 0, shift=30), device),
        1: fit_centroids(generate_points(60, 1, shift=3), device),
    }
    assert route_points(centroid_sets, torch.zeros(1, 16), device)[0].session_id == 1


def test_identical_images_give_one_centroid(device):
    assert fit_centroids(torch.ones(30, 16), device).centroids.tolist() == [[1] * 16]


def test_later_batch_keeps_the_previous_centroids(device):
    previous = fit_centroids(generate_points(40, 0), device)
    centroid_sets = {
        1: fit_centroids(generate_points(40, 1, shift=20), device, previous=previous),
        2: fit_centroids(generate_points(40, 2, shift=6), device),
    }
    assert {route.session_id for route in route_points(centroid_sets, generate_points(9, 3), device)} == {1}


def test_outlier_does_not_inflate_the_novelty_radius(device):
    later_points = generate_points(20, 1)
    later_points[0] += 50
    for centroid_set in (
        fit_centroids(torch.cat([generate_points(30, 0), later_points]), device),
        fit_centroids(later_points, device, previous=fit_centroids(generate_points(200, 0), device)),
    ):
        routes = route_points({1: centroid_set}, generate_points(9, 2, shift=-12), device)
        assert all(route.novelty > 1 for route in routes)


@pytest.mark.parametrize("high_variance_count", [10, 30])
def test_high_variance_class_is_not_novel_next_to_a_low_variance_class(device, high_variance_count):
    points = torch.cat([0.1 * generate_points(60, 0) + 3, generate_points(high_variance_count, 1)])
    routes = route_points({1: fit_centroids(points, device)}, generate_points(200, 2), device)
    assert sum(route.novelty > 1 for route in routes) < 70


def test_repeated_training_image_is_not_novel(device):
    point = generate_points(1, 0)
    (route,) = route_points({1: fit_centroids(point.expand(30, -1), device)}, point, device)
    assert route.novelty < 1
