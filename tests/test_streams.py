"""`predict_stream`, on files, iterables and cameras on loopback."""

import contextlib
import errno
import gc
import itertools
import threading
import weakref
from types import SimpleNamespace

import av
import numpy as np
import pytest
from cameras import PASSWORD, Connection, Server, busy, files, film, greys, level, redirect, rtsp, until, with_sound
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


@pytest.mark.parametrize("scheme", ["ftp", "srt"])
def test_an_unknown_scheme_is_refused_at_the_call(vit, scheme):
    with Server(busy) as server, pytest.raises(ValueError, match="starts with http://"):
        vit.predict_stream(server.url(scheme=scheme))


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
    assert {sources.address(name) for name in (7, "7", "/dev/video7")} == {sources.Address("/dev/video7", "v4l2")}
    monkeypatch.setitem(sources._CAMERA_DRIVERS, "linux", ("lavfi", "testsrc=size=64x48:rate={}"))  # FFmpeg's own
    assert [result.file for result in take(vit.predict_stream(7), 3)] == ["camera 7"] * 3


def test_a_macs_camera_gets_a_rate_that_it_lists_and_is_asked_again_for_a_frame(monkeypatch, caplog):
    pattern = av.open("testsrc=size=64x48", format="lavfi")

    class Camera(contextlib.nullcontext):
        def __getattr__(self, name):
            return getattr(pattern, name)

        def demux(self):
            yield next(pattern.demux())
            raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    def opened(name, mode, format, options, **_):
        if (name, format, options) != ("0:none", "avfoundation", {"framerate": "25"}):
            raise av.error.OSError(errno.EIO, "Input/output error")
        return Camera()

    monkeypatch.setattr(sources, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(av, "open", opened)
    with Live(0, print) as frames:
        assert len(take(frames, 5)) == 5 and "Lost" not in caplog.text


def test_video_that_stalls_while_its_sound_goes_on_is_reconnected(monkeypatch, caplog):
    monkeypatch.setattr(sources, "TIMEOUT", 1)
    with Server(with_sound(100), greys(20, pause=0.05)) as server, Live(server.url(), print) as frames:
        frames.opened()
        until(lambda: server.connections == 2)
    assert "no video for 1 s" in caplog.text


def broadcast(folder, segments, seconds=1):
    """A live playlist of the first segments of `clip.m3u8`, which have ten frames each."""
    entries = "".join(f"#EXTINF:{seconds},\nclip{number}.ts\n" for number in range(segments))
    (folder / "next").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:{seconds}\n#EXT-X-MEDIA-SEQUENCE:0\n{entries}")
    (folder / "next").replace(folder / "live.m3u8")


@pytest.mark.parametrize("lost", [False, True])
def test_a_broadcast_replays_no_frame_after_a_long_segment_or_a_lost_connection(tmp_path, monkeypatch, caplog, lost):
    monkeypatch.setattr(sources, "TIMEOUT", 1)
    monkeypatch.setattr(live, "BACKLOG", 64)
    film(tmp_path / "clip.m3u8", 50, hls_time="1")
    broadcast(tmp_path, 3, seconds := 1 if lost else 2)
    with Server(files(tmp_path)) as server, Live(server.url("live.m3u8"), print) as frames:
        shown = take(frames, 25)
        until(lambda: not lost or "no video for 3 s" in caplog.text)
        broadcast(tmp_path, 5, seconds)
        shown += take(frames, 15)
    assert list(map(level, shown)) == [index % 32 for index in range(40)] and ("Lost" in caplog.text) == lost


@pytest.mark.parametrize(
    "options", [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_key_info_file": "keys"}]
)
def test_a_recorded_playlist_is_read_whole_from_where_it_is_redirected_to(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_bytes(bytes(range(16)))
    (tmp_path / "keys").write_text("key\nkey\n")
    film(tmp_path / "clip.m3u8", 30, hls_time="1", **options)

    def moved(connection):
        (redirect("/clip.m3u8") if "/old/" in connection.head else files(tmp_path))(connection)

    with Server(moved) as server, Live(server.url("old/clip.m3u8"), print) as frames:
        assert [(level(frame), frame.seconds) for frame in frames] == [(index, index / 10) for index in range(30)]


def test_a_playlist_does_without_a_variant_but_not_without_a_segment(tmp_path):
    film(tmp_path / "clip.m3u8", 80, hls_time="1", hls_list_size="0")
    variants = (f"#EXT-X-STREAM-INF:BANDWIDTH=9\n{name}.m3u8\n" for name in ("gone", "clip"))
    (tmp_path / "all.m3u8").write_text("#EXTM3U\n" + "".join(variants))

    def serve(connection):
        (files(tmp_path) if (tmp_path / connection.head.split()[1][1:]).exists() else busy)(connection)

    with Server(serve) as server:
        assert len(list(Live(server.url("all.m3u8"), print))) == 80
        (tmp_path / "clip6.ts").unlink()
        with pytest.raises(OSError, match="broke off.*503"):
            list(Live(server.url("all.m3u8"), print))


def test_a_playlist_cannot_name_a_local_file(tmp_path):
    film(playlist := tmp_path / "clip.m3u8", 10, hls_base_url=f"file://{tmp_path}/")
    with Server(files(tmp_path)) as server, pytest.raises(OSError, match="other than an http"):
        next(Live(server.url(playlist.name), print))


def test_the_recipe_for_long_streams(capsys):
    recipe("endurance.py", "stream", "--count", 320)
    assert "| 320 " in capsys.readouterr().out
