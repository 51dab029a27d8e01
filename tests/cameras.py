"""Cameras and video servers on loopback. A frame's grey level tells which one it is."""

import base64
import contextlib
import io
import re
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from fractions import Fraction

import av
import numpy as np
from PIL import Image

LOGIN, PASSWORD = "admin", "hunter2"


def grey(index):
    return Image.new("RGB", (64, 48), (8 * (index % 32),) * 3)


def level(frame):
    return round(np.asarray(frame.image).mean() / 8)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Server(socketserver.ThreadingTCPServer):
    """Asks for a password, and gives each connection to the next of `scripts`. The last one is kept."""

    daemon_threads = True

    def __init__(self, *scripts, certificate=None):
        super().__init__(("127.0.0.1", 0), Connection)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.scripts, self.connections, self.hung_up = scripts, 0, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, path="video", scheme="http", password=PASSWORD):
        return f"{scheme}://{LOGIN}:{password}@127.0.0.1:{self.server_address[1]}/{path}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Connection(socketserver.StreamRequestHandler):
    def handle(self):
        server = self.server
        with contextlib.suppress(OSError):
            while self.read() and base64.b64encode(f"{LOGIN}:{PASSWORD}".encode()).decode() not in self.head:
                self.reply('WWW-Authenticate: Basic realm="camera"', "Content-Length: 0", status="401 Unauthorized")
            if self.head:
                server.connections += 1
                try:
                    server.scripts[min(server.connections, len(server.scripts)) - 1](self)
                finally:
                    server.hung_up += 1

    def read(self):
        self.head = ""
        while line := self.rfile.readline().strip():
            self.head += line.decode() + "\n"
        return self.head

    def reply(self, *headers, status="200 OK", body=b""):
        sequence = re.search(r"CSeq: \d+", self.head)
        lines = [f"RTSP/1.0 {status}", sequence[0]] if sequence else [f"HTTP/1.1 {status}"]
        self.wfile.write("\r\n".join([*lines, *headers, "", ""]).encode() + body)

    def fall_silent(self):
        self.rfile.read()


def mjpeg(pictures, pause=0.0, then=lambda connection: None):
    def script(connection):
        connection.reply("Content-Type: multipart/x-mixed-replace; boundary=frame")
        for picture in pictures():
            data = io.BytesIO()
            picture.save(data, "JPEG", quality=95)
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {data.tell()}\r\n\r\n"
            connection.wfile.write(head.encode() + data.getvalue() + b"\r\n")
            time.sleep(pause)
        then(connection)

    return script


def greys(start, stop=10**9, **options):
    return mjpeg(lambda: map(grey, range(start, stop)), **options)


def busy(connection):
    connection.reply("Content-Length: 0", status="503 Service Unavailable")


def files(folder, most=None):
    """A web server that can break off after `most` bytes."""

    def script(connection):
        data = (folder / connection.head.split()[1][1:].partition("?")[0]).read_bytes()
        start = int(found[1]) if (found := re.search(r"Range: bytes=(\d+)", connection.head)) else 0
        span = f"Content-Range: bytes {start}-{len(data) - 1}/{len(data)}"
        length = f"Content-Length: {len(data) - start}"
        connection.reply(span, length, "Connection: close", status="206 Partial Content", body=data[start:most])

    return script


def film(path, count, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48, options={"g": "10", "bf": "0"})
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(grey(index))))
        container.mux(stream.encode())
    return path


def rtsp(connection):
    """H.264 over the control connection, as most network cameras offer it."""
    sdp = b"v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
    while not connection.head.startswith("PLAY"):
        body = sdp if connection.head.startswith("DESCRIBE") else b""
        transport = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"
        connection.reply("Session: 1", transport, f"Content-Length: {len(body)}", body=body)
        if not connection.read():
            return
    connection.reply("Session: 1")
    encoder, sequence = av.CodecContext.create("libx264", "w"), 0
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 64, 48, "yuv420p", Fraction(1, 25)
    encoder.options = {"tune": "zerolatency", "g": "10"}
    for index in range(10**9):
        for packet in encoder.encode(av.VideoFrame.from_image(grey(index))):
            for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]:
                data = struct.pack("!BBHII", 0x80, 96, sequence % 65536, 3600 * index, 1) + unit
                connection.wfile.write(struct.pack("!cBH", b"$", 0, len(data)) + data)
                sequence += 1
        time.sleep(0.01)


def with_sound(pictures):
    """MPEG-TS whose video stops after so many pictures, while its sound goes on."""

    def script(connection):
        connection.reply("Content-Type: video/mp2t")
        data = io.BytesIO()
        with av.open(data, "w", "mpegts", {"max_interleave_delta": "1", "flush_packets": "1"}) as container:
            video = container.add_stream("libx264", rate=10, width=64, height=48, options={"tune": "zerolatency"})
            sound = container.add_stream("mp2", rate=16000, layout="mono")
            for index in range(10**9):
                if index < pictures:
                    container.mux(video.encode(av.VideoFrame.from_image(grey(index))))
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), "s16", "mono")
                samples.sample_rate, samples.pts = 16000, 1600 * index
                container.mux(sound.encode(samples))
                connection.wfile.write(data.getvalue())
                data.truncate(data.seek(0))
                time.sleep(0.002)

    return script


def certificate(folder, name="IP:127.0.0.1"):
    """A file with a self-signed certificate and its key."""
    path = folder / f"{re.sub(r'[^0-9a-z]', '', name)}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout - -subj /CN=camera"
    made = subprocess.run([*command.split(), "-addext", f"subjectAltName={name}"], capture_output=True, check=True)
    path.write_bytes(made.stdout)
    return path


def redirect(url):
    return lambda connection: connection.reply(f"Location: {url}", "Content-Length: 0", status="302 Found")
