from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmark.scoring.metrics import purity
from hf_swiftta.config import Settings
from hf_swiftta.frames import SIDE
from hf_swiftta.method.router import ROUTERS, Domains, GroupRouter, Novelty, Sample, place
from hf_swiftta.statistics import SourceSpace
from hf_swiftta.tasks.digest import SEVERAL

WIDTH = 200
SPACE = SourceSpace(torch.zeros(WIDTH), torch.zeros(0, WIDTH), torch.zeros(0), torch.tensor(1.0), torch.tensor(2.5))


def images(count, axis=0, distance=0.0):
    """Descriptors with a spread of 1, whose centre is a squared `distance` from the source."""
    return torch.randn(count, WIDTH) / WIDTH**0.5 + distance**0.5 * torch.eye(WIDTH)[axis]


def thumbnails(count):
    """Of unrelated scenes."""
    return torch.nn.functional.normalize(torch.randn(count, SIDE**2), dim=1)


def placed(points, corrected=False):
    return place(SPACE, points, torch.full((len(points),), corrected))


def route(points, domains=None, pinned=(), seen=None, corrected=False, answers=None, **fields):
    settings, count = Settings(**fields), len(points)
    answers = torch.full((count,), float(SEVERAL)) if answers is None else answers.float()
    samples = map(Sample, placed(points, corrected), thumbnails(count) if seen is None else seen, answers)
    return ROUTERS[settings.router](SPACE, settings).update(domains or Domains.empty(WIDTH + 1), samples, pinned)


def novel(points, domains):
    return GroupRouter.choose(placed(points), domains.centroids, SPACE.radius)[1].tolist()


def with_one_expert(points):
    centre = placed(points).mean(0)
    return replace(Domains.empty(WIDTH + 1, 2), ids=(0, 1), counts=(0, 50), centroids=torch.stack([0 * centre, centre]))


def moving(count, step=0.25):
    """The thumbnails of one take that keeps changing."""
    frames = [thumbnails(1)[0]]
    for noise in thumbnails(count - 1):
        frames.append(torch.nn.functional.normalize(frames[-1] + step * noise, dim=0))
    return torch.stack(frames)


def test_paper_router_is_equation_1():
    points = torch.cat([images(30, axis, 1.0) for axis in range(3)])[torch.randperm(90)]
    centroids, counts, expected = [], [], []
    for x in points.numpy():
        distances = [((x - centroid) ** 2).sum() for centroid in centroids]
        if not distances or min(distances) > (x**2).sum():
            centroids.append(x), counts.append(1), expected.append(len(centroids))
        else:
            k = int(np.argmin(distances))
            counts[k] += 1
            centroids[k] = centroids[k] + max(0.05, 1 / counts[k]) * (x - centroids[k])
            expected.append(k + 1)
    assert 3 < len(centroids) < 90
    assert route(points, router="paper", router_momentum=0.95, max_experts=256).ids == tuple(expected)


def test_clean_images_and_strays_create_nothing():
    points = images(400)
    points[::20] += 3 * torch.eye(WIDTH)[:20]
    routing = route(points)
    assert set(routing.ids) == {0} and not routing.created
    assert novel(points, routing.domains) == [index % 20 == 0 for index in range(400)]


def test_a_still_camera_on_a_clean_scene_creates_nothing():
    assert not route(images(1) + 0.05 * images(100)).created


def test_frames_of_one_take_are_changes_of_one_scene():
    take, photos = route(images(100), seen=moving(100)).novelty, route(images(100)).novelty
    assert photos.count(Novelty.SCENE) == 100 and take.count(Novelty.SCENE) == 1 and take.count(Novelty.CHANGE) > 10


def test_an_empty_frame_leaves_no_trace():
    routing = route(images(40, distance=20), seen=torch.zeros(40, SIDE**2))
    assert set(routing.ids) == {0} and not any(routing.novelty) and not len(routing.domains.recent)


@pytest.mark.parametrize(("distance", "corrected"), [(20, False), (0, True)])
def test_one_scene_creates_an_expert_only_if_it_changes_and_lies_beyond_all_content(distance, corrected):
    points = images(1, distance=distance) + 0.05 * images(200)
    assert len(route(points, seen=moving(200), corrected=corrected).created) == 1
    frozen = route(points, seen=thumbnails(1).expand(200, -1), corrected=corrected)
    assert not frozen.created and list(frozen.novelty[1:]) == [Novelty.NONE] * 199


def test_the_same_scene_in_another_domain_is_another_sample():
    routing = route(torch.cat([images(1), images(1, distance=20)]), seen=thumbnails(1).expand(2, -1))
    assert routing.novelty == (Novelty.SCENE,) * 2


def test_cameras_that_take_turns_keep_a_scene_each():
    routing = route(images(20, distance=2).repeat(10, 1)[:3].repeat(60, 1), seen=thumbnails(3).repeat(60, 1))
    assert routing.novelty.count(Novelty.SCENE) == len(routing.domains.recent) == 3 and not routing.created


@pytest.mark.parametrize(("classes", "distance", "experts"), [(100, 1, 1), (1, 1, 0), (1, 6, 1)])
def test_a_run_of_one_class_is_a_domain_only_beyond_what_content_explains(classes, distance, experts):
    assert len(route(images(100, distance=distance), answers=torch.arange(100) % classes).created) == experts


def test_one_domain_gets_one_expert_though_its_content_falls_into_groups():
    points = torch.cat([images(40, axis, 1.5) for axis in range(1, 7)]) + 6**0.5 * torch.eye(WIDTH)[0]
    assert route(points[torch.randperm(240)]).created == [1]


def test_a_shift_inside_the_radius_is_found():
    points = images(100, distance=0.8)
    assert not any(novel(points, Domains.empty(WIDTH + 1))) and set(route(points).ids[30:]) == {1}


@pytest.mark.parametrize("order", ["continual", "mixed"])
def test_domains_are_told_apart(order):
    points = torch.cat([images(80, axis, distance) for axis, distance in enumerate([0, 1, 1.5, 2, 4])])
    index = torch.randperm(400) if order == "mixed" else torch.arange(400)
    routing = route(points[index])
    assert purity(routing.ids, (index // 80).tolist()) > 0.85
    assert len(routing.domains.ids) - 1 == 4


def test_an_expert_between_two_domains_is_split():
    points = torch.cat([images(60, 1, 1), images(60, 2, 1)]) + 0.7**0.5 * torch.eye(WIDTH)[0]
    index = torch.randperm(120)
    routing = route(points[index], with_one_expert(points))
    assert routing.created == [2]
    assert purity(routing.ids[60:], (index[60:] // 60).tolist()) > 0.95


def test_an_expert_with_a_small_share_of_the_stream_is_split_too():
    pair = torch.cat([images(30, 1, 1), images(30, 2, 1)]) + 0.7**0.5 * torch.eye(WIDTH)[0]
    points, index = images(1200), torch.randperm(60)
    points[::20] = pair[index]
    routing = route(points, with_one_expert(pair))
    assert routing.created == [2]
    assert purity(routing.ids[::20][40:], (index[40:] // 30).tolist()) > 0.95


def test_an_expert_does_not_follow_a_fading_shift_into_the_source():
    fading = torch.cat([images(30, 0, distance) for distance in np.linspace(2, 0, 30)])
    routing = route(images(200), route(fading).domains)
    assert routing.ids.count(0) >= 195


@pytest.mark.parametrize("router", ["groups", "paper"])
def test_the_cap_holds_ids_are_fresh_and_batching_does_not_matter(router):
    points = torch.cat([images(16, axis, 4) for axis in range(12)])
    seen = thumbnails(len(points))
    whole = route(points, seen=seen, router=router, max_experts=3)
    assert len(whole.domains.ids) == 4 and whole.merges
    assert whole.created == list(range(1, len(whole.created) + 1))
    domains, ids = None, ()
    for part, own in zip(points.split(7), seen.split(7), strict=True):
        routing = route(part, domains, seen=own, router=router, max_experts=3)
        domains, ids = routing.domains, ids + routing.ids
    assert ids == whole.ids and torch.equal(domains.centroids, whole.domains.centroids)


def test_pinned_experts_neither_move_nor_merge():
    start = route(torch.cat([images(16, 0, 4), images(16, 1, 4)]), max_experts=2).domains
    routing = route(torch.cat([images(16, axis, 4) for axis in range(4)]), start, pinned=[1, 2], max_experts=2)
    assert routing.domains.ids == start.ids and torch.equal(routing.domains.centroids, start.centroids)
    assert start.ids == (0, 1, 2) and not any(routing.ids[32:])
