"""Videos, and a network camera on loopback."""

import base64
import contextlib
import itertools
import re
import socket
import struct
import threading
import time
from fractions import Fraction

import av

from tests.vision.models import scene

RATE = 25


def write_video(path, pictures, codec="libx264", pixels="yuv420p", spoil=(), prepare=None):
    """The packets whose numbers are in `spoil` are overwritten, but for their start codes."""
    with av.open(f"file:{path}", "w") as file:
        stream = file.add_stream(codec, RATE, {"crf": "8", "g": "1"} if spoil else {"crf": "8"})
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixels
        if prepare:
            prepare(file, stream)
        frames = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for number, packet in enumerate(packets):
            if number in spoil:
                packet.update(bytes(packet)[:4].ljust(packet.size, b"\x41"))
            file.mux(packet)
    return path


def moving_square(count):
    """Frame n shows a red square in column n % 8."""
    return [scene(number % 8) for number in range(count)]


class RtspCamera:
    """Just enough RTSP for FFmpeg: H.264 over the control connection, behind a password."""

    def __init__(self, login="admin:hunter2"):
        self.column, self.is_silent = 0, False
        self._login = base64.b64encode(login.encode()).decode()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.switch_on()
        threading.Thread(target=self._accept, daemon=True).start()
        self.address = f"rtsp://{login}@127.0.0.1:{self._listener.getsockname()[1]}/live"

    def switch_on(self):
        self._is_off = threading.Event()

    def switch_off(self):
        """It hangs up on everyone. It keeps its port, which another test might otherwise take."""
        self._is_off.set()

    def close(self):
        self.switch_off()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client, self._is_off), daemon=True).start()

    def _serve(self, client, is_off):
        with client, client.makefile("r", newline="\r\n") as lines, contextlib.suppress(OSError):
            while not is_off.is_set() and (request := "".join(itertools.takewhile(str.strip, lines))):
                status, headers, body = self._answer(request)
                number = re.search(r"CSeq: (\d+)", request)[1]
                head = f"RTSP/1.0 {status}\r\nCSeq: {number}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
                client.sendall((head + body).encode())
                if request.startswith("PLAY"):
                    return self._play(client, is_off)

    def _answer(self, request):
        if f"Basic {self._login}" not in request:
            return "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n', ""
        if request.startswith("DESCRIBE"):
            media = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
            return "200 OK", "Content-Type: application/sdp\r\n", media
        return "200 OK", "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n", ""

    def _play(self, client, is_off):
        encoder, sequence = av.CodecContext.create("libx264", "w"), itertools.count()
        encoder.height, encoder.width = scene().shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, RATE)
        encoder.options = {"tune": "zerolatency", "crf": "8", "threads": "1"}
        for number in itertools.count():
            time.sleep(1 / RATE)
            if is_off.is_set():
                return
            if self.is_silent:
                continue
            frame = av.VideoFrame.from_ndarray(scene(self.column), "rgb24")
            frame.pts = number
            units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
            for place, unit in enumerate(units, 1):
                kind, stamp = 96 | 128 * (place == len(units)), number * 90_000 // RATE
                packet = struct.pack("!BBHII", 128, kind, next(sequence) % 65536, stamp, 1) + unit
                client.sendall(struct.pack("!cBH", b"$", 0, len(packet)) + packet)
