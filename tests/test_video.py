"""A video's colours and times are those that a player shows."""

from fractions import Fraction

import av
import numpy as np
import pytest
from cameras import Server, files, grey
from tiny import python

from hf_swiftta.media.footage import read_frames
from hf_swiftta.media.live import Live

LUMA = np.array([0.2627, 0.6780, 0.0593])
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def signal_of(nits, transfer):
    """ITU-R BT.2100, from light to signal."""
    if transfer == "smpte2084":
        power = (nits / 1e4) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 / (nits / 1000 @ LUMA) ** (1 / 6)
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(abs(12 * scene - 0.284669)) + 0.559911)


def hdr_film(path, colours, transfer):
    """A flat frame for each colour, in SDR's levels. Those above 255 are highlights."""
    tags = {"color_trc": transfer, "color_primaries": "bt2020", "colorspace": "bt2020nc", "color_range": "tv"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=32, height=32, options={"qp": "0", **tags})
        stream.pix_fmt = "yuv420p10le"
        for colour in colours:
            red, _, blue = signal = signal_of(203 * TO_BT2020 @ (np.array(colour) / 255) ** 2.4, transfer)
            luma, frame = signal @ LUMA, av.VideoFrame(32, 32, "yuv420p10le")
            values = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
            for plane, value in zip(frame.planes, values, strict=True):
                np.frombuffer(plane, np.uint16)[:] = round(value)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_keeps_the_scenes_colours_and_its_highlights_apart(tmp_path, transfer):
    scene = [(20, 20, 20), (118, 118, 118), (180, 70, 60), (70, 160, 80), (60, 80, 180)]
    path = hdr_film(tmp_path / "clip.mkv", [*scene, (255,) * 3, (340,) * 3, (490,) * 3], transfer)
    colours = np.array([frame.image.getpixel((16, 16)) for frame in read_frames(path)])
    assert abs(colours[:5] - scene).mean() < 2 and abs(colours[:5] - scene).max() < 10
    assert abs(colours[5:] - np.array([[226], [241], [249]])).max() <= 4


def recording(path, ticks, codec="libx264"):
    with av.open(str(path), "w") as container:
        options = {"bf": "2", "x264-params": "b-adapt=0:scenecut=0"}
        stream = container.add_stream(codec, rate=25, width=64, height=48, options=options)
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_image(grey(index))
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def ticks_of(frames):
    return [round(25 * frame.seconds, 3) for frame in frames]


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("suffix", ["avi", "asf", "mkv", "mp4", "mpg", "ts"])
def test_seconds_count_from_zero_in_order(tmp_path, suffix, codec):
    first = 0 if suffix == "avi" else 5000
    path = recording(tmp_path / f"clip.{suffix}", range(first, first + 12), codec)
    assert ticks_of(read_frames(path)) == list(range(12))


def test_seconds_keep_a_pause_and_go_on_across_a_join(tmp_path):
    parts = recording(tmp_path / "a.ts", [900, 901, 902, 903, 950, 951]), recording(tmp_path / "b.ts", range(50, 56))
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    expected = [0, 1, 2, 3, *range(50, 58)]
    assert ticks_of(read_frames(tmp_path / "joined.ts", skip=print)) == expected
    with Server(files(tmp_path)) as server, Live(server.url("joined.ts"), print) as frames:
        assert ticks_of(frames) == expected


def test_a_half_read_video_ends_quietly_with_the_program(tmp_path):
    script = """
import os, sys
os.dup2(1, 2)
from hf_swiftta.media.footage import read_frames
print(next(frames := read_frames(sys.argv[1])).number)
import av, hf_swiftta.media.video
"""
    assert python("-c", script, recording(tmp_path / "clip.mp4", range(12))) == "0\n"
