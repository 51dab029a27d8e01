"""A URL's secrets reach no message and no file, and a server proves who it is before it gets them."""

import itertools
import logging
import traceback
from pathlib import Path

import av
import pytest
from cameras import PASSWORD, Server, certificate, files, film, grey, greys, level, redirect, rtsp
from commands import rows, swiftta
from tiny import calibrated, clean, picture_folder

from hf_swiftta.media.live import Live
from hf_swiftta.media.sources import shown
from hf_swiftta.media.urls import is_url

HOST = "127.0.0.1:554"
NAMES = {
    f"rtsp://admin:walrus@{HOST}/live": f"rtsp://{HOST}/live",
    f" RTSP://admin:walrus@{HOST}/live\n": f"RTSP://{HOST}/live",
    f"rtsp:/admin:walrus@{HOST}/live": f"rtsp:/{HOST}/live",
    f"/home/rtsp:/admin:walrus@{HOST}/live": f"/home/rtsp:/{HOST}/live",
    f"rtsp:\\admin:walrus@{HOST}\\live": f"rtsp:\\{HOST}\\live",
    f"'rtsp://admin:walrus@{HOST}/live'": f"'rtsp://{HOST}/live'",
    f"rtsp//admin:walrus@{HOST}/live": f"{HOST}/live",
    f"admin:walrus@{HOST}/live": f"{HOST}/live",
    f"//admin:walrus@{HOST}": HOST,
    f"{HOST}/live?token=walrus": f"{HOST}/live?token=***",
    f"{HOST}/live;key=walrus": f"{HOST}/live;key=***",
    "rtsp://admin:walrus/live": "rtsp://admin:***",
    "rtsp://admin:walrus%40gate/live": "rtsp://admin:***",
    "rtsp%3A%2F%2Fadmin%3Awalrus%40gate": "rtsp%3A***",
    "https://walrus@gate/live": "https://gate/live",
    "rtsp://admin:walrus@[::1]:554/live": "rtsp://[::1]:554/live",
    "rtsp://admin:p@ss/w?rd@10.0.0.2:554/live": "rtsp://10.0.0.2:554/live",
    "http://gate/video?user=a&pwd=walrus&channel=2": "http://gate/video?user=***&pwd=***&channel=2",
    "http://gate/video?pwd=a@walrus&walrus": "http://gate/video?pwd=***&***",
    f"http://admin:walrus@{HOST}/video?pwd=a@walrus": f"http://{HOST}/video?pwd=***",
    "http://admin:walrus@gate/video?pwd=a@walrus": "http://***",
    "http://admin:123?walrus=1@gate/video": "http://***",
    "http://gate/video?walrus": "http://gate/video?***",
    "http://gate/video#walrus": "http://gate/video#***",
    "http://gate/video;session=walrus/1": "http://gate/video;session=***",
    "rtsp://gate/user=admin_password=walrus_channel=1.sdp": "rtsp://gate/user=***",
}


@pytest.mark.parametrize("url", NAMES)
def test_a_url_has_one_safe_name_in_any_spelling(url):
    assert shown(url) == NAMES[url] and "walrus" not in shown(Path(url))


def test_no_part_of_a_password_is_shown_whatever_its_characters():
    for start, marks in itertools.product(("rtsp://", "rtsp:/", ""), itertools.product("@/#?:=&;%\\ ", repeat=3)):
        for first in ("walrus", "777"):
            name = shown(f"{start}admin:{first}{'walrus'.join(marks)}walrus@gate/live")
            assert "walrus" not in name and "777" not in name, marks


@pytest.mark.parametrize("name", ["photo@2x.png", "C:\\me@work", "runs/10:30", "sweep/a=1&b=2", "me/model", "why?.png"])
def test_a_files_name_is_no_url(name):
    assert not is_url(name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    calibrated().model.save_pretrained(folder / "model")
    calibrated().image_processor.save_pretrained(folder / "model")
    picture_folder(folder / "data" / "0", clean(4))
    return folder


def spellings(server):
    url = server.url(password="walrus")
    return [url, url.upper(), f" {url}", str(Path(url)), url.removeprefix("http://"), server.url("a?key=walrus", "srt")]


@pytest.mark.parametrize(
    "command",
    [
        "calibrate MODEL URL -o out",
        "calibrate URL DATA -o out",
        "calibrate MODEL DATA -oURL",
        "run MODEL DATA --calibrate=URL",
        "run MODEL DATA --mode disabled --output URL",
        "run MODEL DATA --base-model URL",
        "run MODEL DATA --mode URL",
        "run MODEL DATA --top-k=URL",
        "run MODEL DATA --unknown=URL",
        "run MODEL URL --mode disabled",
        "evaluate MODEL URL",
        "evaluate MODEL DATA --twins URL",
        "evaluate MODEL DATA --masks URL",
        "merge MODEL URL -o out",
        "export MODEL -o out --check URL",
        "inspect URL",
        "URL",
    ],
)
def test_the_command_shows_no_secret_and_writes_nothing(site, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    with Server(greys(0)) as server:
        for url in spellings(server):
            words = [
                {"MODEL": site / "model", "DATA": site / "data"}.get(w, w.replace("URL", url)) for w in command.split()
            ]
            with pytest.raises(SystemExit) as caught:
                raise SystemExit(swiftta(*words))
            said = "".join(capsys.readouterr()).lower()
            assert caught.value.code and "127.0.0.1" in said and "walrus" not in said and PASSWORD not in said
    assert not [path for path in tmp_path.rglob("*") if path.is_file() or ":" in path.name]


def test_a_url_in_free_text_loses_its_secrets_alone(site, tmp_path):
    credit = "rtsp://admin:walrus@gate/live by me@example.org"
    frames = picture_folder(tmp_path / "frames", clean(100))
    assert swiftta("calibrate", site / "model", frames, "-o", tmp_path / "out", "--credit", credit) == 0
    assert "rtsp://gate/live by me@example.org" in "".join(p.read_text("utf-8") for p in tmp_path.glob("out/*.json"))


CALLS = {
    "predict": lambda model, url, _: model.predict([url]),
    "predict_stream": lambda model, url, _: next(model.predict_stream(url)),
    "calibrate": lambda model, url, _: model.calibrate(url),
    "calibrate on a list": lambda model, url, _: model.calibrate([url]),
    "evaluate": lambda model, url, _: model.evaluate(url),
    "twins": lambda model, url, data: model.evaluate(data, twins=url),
    "from_pretrained": lambda model, url, _: model.from_pretrained(url),
    "merge": lambda model, url, _: model.merge(url),
    "reload": lambda model, url, _: model.reload(url),
    "save_pretrained": lambda model, url, _: model.save_pretrained(url),
}


@pytest.mark.parametrize("call", CALLS)
def test_no_exception_holds_a_secret(vit, site, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server(greys(0)) as server:
        for url in [*spellings(server), Path(server.url(password="walrus"))]:
            with pytest.raises((ValueError, OSError), match=r"127\.0\.0\.1") as caught:
                CALLS[call](vit, url, site / "data")
            said = "".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__)
            assert "walrus" not in said.lower() and not any(tmp_path.iterdir())


def test_a_password_that_cannot_be_parsed_is_refused_with_its_remedy():
    with Server(rtsp) as server, pytest.raises(ValueError, match=r"rtsp://127.0.0.1:\d+/live.*%2F"):
        Live(server.url("live", "rtsp", "wal/rus"), print)


def test_ffmpegs_log_holds_no_secret(caplog):
    caplog.set_level(logging.NOTSET + 1)
    av.logging.set_level(av.logging.TRACE)
    try:
        with Server(greys(0, pause=0.01)) as server, Live(server.url("video?key=walrus"), print) as frames:
            next(frames)
    finally:
        av.logging.set_level(None)
    assert PASSWORD not in caplog.text and "walrus" not in caplog.text


def first_level(url, **options):
    with Live(url, print, **options) as frames:
        return level(next(frames))


@pytest.mark.parametrize("kind", ["https", "rtsps", "redirect", "playlist", "segments"])
def test_a_certificate_is_checked_unless_the_user_opts_out(tmp_path, kind):
    film(tmp_path / "clip.m3u8", 20, hls_time="1")
    script = {"https": greys(0, 5), "redirect": greys(0, 5), "rtsps": rtsp}.get(kind, files(tmp_path))
    own, foreign = certificate(tmp_path), certificate(tmp_path, "DNS:another.invalid")
    for served, trusted in ((own, foreign), (foreign, foreign)):
        with Server(script, certificate=served) as server:
            url = server.url("clip.m3u8" if kind == "playlist" else "", "rtsps" if kind == "rtsps" else "https")
            (tmp_path / "far.m3u8").write_text((tmp_path / "clip.m3u8").read_text().replace("clip", f"{url}clip"))
            with Server(redirect(url) if kind == "redirect" else files(tmp_path)) as plain:
                url = plain.url("far.m3u8") if kind in ("redirect", "segments") else url
                for verify in (True, trusted):
                    with pytest.raises(OSError, match="Cannot open" if kind == "redirect" else "--ca-file"):
                        first_level(url, verify=verify)
                assert not server.connections
                assert first_level(url, verify=False) < 16
                assert served != own or first_level(url, verify=own) < 16


@pytest.mark.parametrize("path", ["snap.jpg", "snap.jpg?name=a.jpg", "snap.jpg?%d.jpg"])
def test_the_certificate_of_a_single_picture_is_checked(tmp_path, path):
    grey(3).save(tmp_path / "snap.jpg")
    with Server(files(tmp_path), certificate=(own := certificate(tmp_path))) as server:
        with pytest.raises(OSError, match="--ca-file"):
            first_level(server.url(path, "https"))
        assert not server.connections and first_level(server.url(path, "https"), verify=own) == 3


def test_the_systems_cas_are_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(own := certificate(tmp_path)))
    with Server(greys(3, 9), certificate=own) as server:
        assert first_level(server.url(scheme="https")) == 3


def test_predict_stream_takes_a_ca_or_an_opt_out(vit, tmp_path):
    with Server(greys(0, 9), certificate=(own := certificate(tmp_path))) as server:
        url = server.url(scheme="https")
        with pytest.raises(OSError, match="verify=False"):
            next(vit.predict_stream(url))
        assert [next(vit.predict_stream(url, verify=verify)).frame for verify in (own, str(own), False)] == [0] * 3


def test_the_command_takes_a_ca_or_an_opt_out(site, tmp_path, capsys):
    film(tmp_path / "clip.mp4", 5, movflags="faststart")
    with Server(files(tmp_path), certificate=(own := certificate(tmp_path))) as server:
        run = ("run", site / "model", server.url("clip.mp4", "https"), "--mode", "disabled", "-o")
        assert swiftta(*run, tmp_path / "a") == 1 and "--no-verify" in capsys.readouterr().err
        assert swiftta(*run, tmp_path / "b", "--ca-file", __file__) == 1 and "PEM" in capsys.readouterr().err
        assert swiftta(*run, tmp_path / "c", "--ca-file", own) == swiftta(*run, tmp_path / "d", "--no-verify") == 0
    assert len(rows(tmp_path / "c")) == len(rows(tmp_path / "d")) == 5
