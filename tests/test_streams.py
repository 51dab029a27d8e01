"""`predict_stream`, on files, iterables and cameras on loopback."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
from cameras import PASSWORD, Connection, Server, busy, files, film, greys, level, rtsp, until
from commands import write_video
from tiny import calibrated, mixed, noisy, picture_folder, pictures, recipe, snapshot

from hf_swiftta.media import live, sources
from hf_swiftta.media.live import Live


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(live, "FIRST_PAUSE", 0.01)


def take(iterator, count):
    return list(itertools.islice(iterator, count))


@pytest.mark.parametrize("form", ["folder", "video", "list", "array"])
def test_a_stream_gives_and_learns_what_predict_does(tmp_path, form):
    source = {
        "folder": lambda: picture_folder(tmp_path, noisy(40)),
        "video": lambda: write_video(tmp_path / "clip.mp4", noisy(40), bit_rate=10**7),
        "list": lambda: pictures(noisy(40)),
        "array": lambda: np.stack(pictures(noisy(40))),
    }[form]()
    whole, lazy = calibrated(), calibrated()
    results = list(lazy.predict_stream(source, stream="a"))
    assert results == whole.predict(source, stream="a") and snapshot(lazy) == snapshot(whole)
    assert [result.frame for result in results] == list(range(40)) and lazy.experts


@pytest.mark.parametrize("kind", ["vit", "segformer"])
def test_an_endless_iterable_is_read_no_further_than_asked_and_nothing_is_kept(kind):
    given = []

    def endless():
        for seed in itertools.count():
            given.append(weakref.ref(image := pictures(noisy(1, seed))[0]))
            yield image

    results = calibrated(kind).predict_stream(endless())
    assert not given
    kept = [weakref.ref(result) for result in take(results, 20)]
    gc.collect()
    assert len(given) == 20 and not any(reference() for reference in (*given[:-1], *kept[:-1]))


def test_a_buffer_may_be_filled_again():
    buffer, frames = np.zeros((32, 32, 3), np.uint8), pictures(mixed(8))

    def capture():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert list(calibrated().predict_stream(capture(), batch_size=8)) == calibrated().predict(frames)


def test_a_bad_frame_is_passed_over_with_a_warning(vit):
    first, last = pictures(noisy(2))
    with pytest.warns(UserWarning, match="Cannot read the 4 bytes"):
        assert [result.frame for result in vit.predict_stream(iter([first, b"oops", last]))] == [0, 2]


def test_the_mode_is_that_in_which_a_frame_is_asked_for(learnt):
    results, before = learnt.predict_stream(iter(pictures(noisy(8, 9)))), learnt.experts
    with learnt.frozen():
        take(results, 4)
    assert learnt.experts == before and len(list(results)) == 4 and learnt.experts != before


@pytest.mark.parametrize(
    ("source", "arguments", "error"),
    [
        ("nowhere", {}, FileNotFoundError),
        (__file__, {}, ValueError),
        ("ftp://127.0.0.1/film", {}, ValueError),
        (-1, {}, ValueError),
        (None, {}, TypeError),
        (noisy(1), {}, TypeError),
        ([], {"batch_size": 0}, ValueError),
        ([], {"stream": ["a"]}, (TypeError, ValueError)),
    ],
)
def test_bad_arguments_are_refused_at_the_call(vit, source, arguments, error):
    with pytest.raises(error):
        vit.predict_stream(source, **arguments)


def test_a_lost_camera_is_reconnected_and_its_password_is_never_shown(vit, caplog):
    with Server(greys(0, 5), busy, greys(5, pause=0.05)) as server:
        results = vit.predict_stream(server.url())
        first = take(results, 8)
        results.close()
        until(lambda: server.hung_up == 3)
    assert [result.frame for result in first[:5]] == list(range(5))
    assert "Lost http://127.0.0.1" in caplog.text and PASSWORD not in caplog.text + first[0].file


def test_a_silent_camera_is_reconnected(monkeypatch):
    monkeypatch.setattr(sources, "TIMEOUT", 1)
    with Server(greys(0, 5, then=Connection.fall_silent), greys(20, 25)) as server, Live(server.url(), print) as frames:
        assert 20 in map(level, take(frames, 6))


def test_a_slow_reader_gets_the_newest_frames():
    with Server(greys(0, 120, then=Connection.fall_silent)) as server, Live(server.url(), print) as frames:
        frames.opened()
        until(lambda: frames._receiver.number >= 119)
        frame = next(frames)
        assert frame.number >= 119 - live.BACKLOG and level(frame) == frame.number % 32


def test_rtsp():
    with Server(rtsp) as server, Live(server.url(scheme="rtsp"), print) as frames:
        shown = take(frames, 12)
        assert frames.finite is False and len({(level(frame) - frame.number) % 32 for frame in shown}) == 1


def test_the_url_of_a_file_loses_no_frame_and_ends(vit, tmp_path):
    path = film(tmp_path / "clip.mp4", 60, movflags="faststart")
    with Server(files(tmp_path)) as server:
        assert list(vit.predict_stream(server.url("clip.mp4"))) == calibrated().predict(path)
    with Server(files(tmp_path, path.stat().st_size - 300)) as server, pytest.raises(OSError, match="broke off"):
        list(vit.predict_stream(server.url("clip.mp4")))


def test_a_camera_that_never_opens_is_an_error(vit):
    with Server(greys(0)) as server, pytest.raises(OSError, match="Cannot open.*401") as caught:
        next(vit.predict_stream(server.url(password="mistyped")))
    assert "mistyped" not in str(caught.value)


def test_an_abandoned_stream_lets_go_of_its_camera(vit):
    with Server(greys(0, pause=0.01)) as server:
        next(vit.predict_stream(server.url()))
        until(lambda: server.hung_up == 1 and not any("http" in thread.name for thread in threading.enumerate()))


def test_a_camera_device_is_read_through_its_driver(vit, monkeypatch):
    monkeypatch.setattr(sources.sys, "platform", "linux")
    assert {sources.address(name) for name in (7, "7", "/dev/video7")} == {("/dev/video7", "v4l2")}
    monkeypatch.setitem(sources._CAMERA_DRIVERS, "linux", ("lavfi", "testsrc=size=64x48:rate={}"))  # FFmpeg's own
    assert [result.file for result in take(vit.predict_stream(7), 3)] == ["camera 7"] * 3


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:p@ss/w?rd@10.0.0.2:554/live", "rtsp://10.0.0.2:554/live"),
        ("http://gate/video?user=a&pwd=b&channel=2", "http://gate/video?user=***&pwd=***&channel=2"),
    ],
)
def test_a_urls_secrets_stay_out_of_its_name(url, name):
    assert sources.shown(url) == name


def test_the_recipe_for_long_streams(capsys):
    recipe("endurance.py", "stream", "--count", 320)
    assert "| 320 " in capsys.readouterr().out
