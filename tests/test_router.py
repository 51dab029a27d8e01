import numpy as np
import pytest
import torch

from benchmark.scoring.metrics import purity
from hf_swiftta.config import Settings
from hf_swiftta.routing.router import ROUTERS, Domains, Views
from hf_swiftta.routing.scenes import SIDE, News
from hf_swiftta.statistics import SourceSpace

WIDTH = 200
SPACE = SourceSpace(torch.zeros(WIDTH), torch.zeros(0, WIDTH), torch.zeros(0), torch.tensor(1.0), torch.tensor(2.5))


def images(count, axis=0, distance=0.0):
    """Descriptors with a spread of 1, whose centre is a squared `distance` from the source."""
    return torch.randn(count, WIDTH) / WIDTH**0.5 + distance**0.5 * torch.eye(WIDTH)[axis]


def outlines(count):
    """Of unrelated scenes."""
    return torch.nn.functional.normalize(torch.randn(count, SIDE**2), dim=1)


def route(points, domains=None, learn=True, pinned=(), seen=None, lifted=False, clean_score=None, **fields):
    settings, count = Settings(**fields), len(points)
    views = Views(points, outlines(count) if seen is None else seen, [False] * count, [False] * count, [lifted] * count)
    router = ROUTERS[settings.router](SPACE, settings, clean_score)
    return router.route(domains or Domains.empty(WIDTH + 1), views, learn=learn, pinned=pinned)


def moving(count, step=0.25):
    """The outlines of one take that keeps changing."""
    frames = [outlines(1)[0]]
    for noise in outlines(count - 1):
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
    assert route(points, router="paper", router_momentum=0.95, max_experts=256).ids == expected


def test_clean_images_and_strays_found_nothing():
    points = images(400)
    points[::20] += 3 * torch.eye(WIDTH)[:20]
    routing = route(points)
    assert set(routing.ids) == {0} and not routing.spawns
    assert routing.novel == [index % 20 == 0 for index in range(400)]


def test_a_still_camera_on_a_clean_scene_founds_nothing():
    assert not route(images(1) + 0.05 * images(100)).spawns


def test_frames_of_one_take_are_not_the_samples_that_as_many_scenes_are():
    points = images(100, distance=1.5)
    take, photos = route(points, seen=moving(100)), route(points)
    assert photos.spawns and photos.news.count(News.SCENE) == 100
    assert not take.spawns and take.news.count(News.SCENE) < 10 < take.news.count(News.CHANGE)


@pytest.mark.parametrize(("distance", "lifted"), [(20, False), (0, True)])
def test_one_scene_founds_an_expert_only_if_it_lives_and_lies_beyond_all_content(distance, lifted):
    points = images(1, distance=distance) + 0.05 * images(200)
    assert len(route(points, seen=moving(200), lifted=lifted).spawns) == 1
    frozen = route(points, seen=outlines(1).expand(200, -1), lifted=lifted)
    assert not frozen.spawns and frozen.news[1:] == [News.NONE] * 199


def test_the_same_scene_in_another_domain_is_another_sample():
    routing = route(torch.cat([images(1), images(1, distance=20)]), seen=outlines(1).expand(2, -1))
    assert routing.news == [News.SCENE] * 2


def test_cameras_that_take_turns_keep_a_scene_each():
    routing = route(images(20, distance=2).repeat(10, 1)[:3].repeat(60, 1), seen=outlines(3).repeat(60, 1))
    assert routing.news.count(News.SCENE) == len(routing.domains.recent) == 3 and not routing.spawns


@pytest.mark.parametrize("distance", [0.07, 0.5])
@pytest.mark.parametrize(("score", "founded"), [(0.9, 0), (0.5, 1)])
def test_a_mild_shift_gets_an_expert_only_if_the_model_is_troubled(distance, score, founded):
    domains = None
    for points in images(160, distance=distance).split(16):
        domains = route(points, domains, clean_score=0.9).scored([score] * 16).domains
    assert len(domains.ids) - 1 == founded


def test_a_shift_well_inside_the_radius_is_found():
    routing = route(images(100, distance=0.5))
    assert not any(routing.novel) and set(routing.ids[30:]) == {1}


@pytest.mark.parametrize("order", ["continual", "mixed"])
def test_domains_are_told_apart(order):
    points = torch.cat([images(80, axis, distance) for axis, distance in enumerate([0, 0.6, 1, 2, 4])])
    index = torch.randperm(400) if order == "mixed" else torch.arange(400)
    routing = route(points[index])
    assert purity(routing.ids, (index // 80).tolist()) > 0.9
    assert len(routing.domains.ids) - 1 == 4


def test_an_expert_between_two_domains_is_split():
    points = torch.cat([images(60, 1, 0.35), images(60, 2, 0.35)]) + 0.7**0.5 * torch.eye(WIDTH)[0]
    index = torch.randperm(120)
    blend = torch.nn.functional.pad(points.mean(0, keepdim=True), (0, 1))
    start = Domains((0, 1), (0, 50), torch.cat([0 * blend, blend]), torch.zeros(0, WIDTH + 1), torch.zeros(0), 2)
    routing = route(points[index], start)
    assert routing.spawns[0].parent == 1
    assert purity(routing.ids[60:], (index[60:] // 60).tolist()) > 0.95


def test_an_expert_with_a_small_share_of_the_stream_is_split_too():
    pair = torch.cat([images(30, 1, 0.3), images(30, 2, 0.3)]) + 0.7**0.5 * torch.eye(WIDTH)[0]
    points, index = images(1200), torch.randperm(60)
    points[::20] = pair[index]
    blend = torch.nn.functional.pad(pair.mean(0, keepdim=True), (0, 1))
    start = Domains((0, 1), (0, 50), torch.cat([0 * blend, blend]), torch.zeros(0, WIDTH + 1), torch.zeros(0), 2)
    routing = route(points, start)
    assert [spawn.parent for spawn in routing.spawns] == [1]
    assert purity(routing.ids[::20][40:], (index[40:] // 30).tolist()) > 0.95


def test_an_expert_does_not_follow_a_fading_shift_into_the_source():
    fading = torch.cat([images(30, 0, distance) for distance in np.linspace(2, 0, 30)])
    routing = route(images(200), route(fading).domains)
    assert routing.ids.count(0) >= 195


@pytest.mark.parametrize("router", ["groups", "paper"])
def test_the_cap_holds_ids_are_fresh_and_batching_does_not_matter(router):
    points = torch.cat([images(12, axis, 4) for axis in range(12)])
    seen = outlines(len(points))
    whole = route(points, seen=seen, router=router, max_experts=3)
    assert len(whole.domains.ids) == 4 and whole.merges
    assert [spawn.id for spawn in whole.spawns] == list(range(1, len(whole.spawns) + 1))
    domains, ids = None, []
    for part, own in zip(points.split(7), seen.split(7), strict=True):
        routing = route(part, domains, seen=own, router=router, max_experts=3)
        domains, ids = routing.domains, ids + routing.ids
    assert ids == whole.ids and torch.equal(domains.centroids, whole.domains.centroids)


def test_pinned_experts_neither_move_nor_merge():
    start = route(torch.cat([images(12, 0, 4), images(12, 1, 4)]), max_experts=2).domains
    routing = route(torch.cat([images(12, axis, 4) for axis in range(4)]), start, pinned=[1, 2], max_experts=2)
    assert routing.domains.ids == start.ids and torch.equal(routing.domains.centroids, start.centroids)
    assert all(routing.novel[24:])


@pytest.mark.parametrize("router", ROUTERS)
def test_a_frozen_router_learns_nothing(router):
    start = route(images(20, 0, 4), router=router).domains
    routing = route(torch.cat([images(5, 0, 4), images(20, 1, 4)]), start, learn=False, router=router)
    assert routing.ids[:5] == [1] * 5 and not routing.spawns
    assert routing.domains.counts == start.counts and torch.equal(routing.domains.centroids, start.centroids)
