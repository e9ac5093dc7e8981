import contextlib
import functools
import http.server
import io
import logging
import threading

import av
import numpy as np
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from clinfer import ClinferError
from clinfer.vision import Pipeline, Preprocess, open_source
from clinfer.vision.sources import video
from clinfer.vision.sources.passwords import without_password
from tests.vision.cameras import RATE, RtspCamera, moving_square, write_video
from tests.vision.models import column_of, scene, taking


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a sound server must not seem to have fallen silent."""
    monkeypatch.setattr(video, "_SILENCE_SECONDS", 300)


def items_of(path, **options):
    return list(open_source(path, **options).read(threading.Event()))


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a: b.mp4", "libx264", "yuv420p"),
        ("deep.mkv", "libx264", "yuv444p10le"),
        ("bare.h264", "libx264", "yuv420p"),
        ("camera.avi", "mjpeg", "yuvj422p"),
        ("moving.gif", "gif", "rgb8"),
    ],
)
def test_a_video_loses_no_frame(detector, tmp_path, name, codec, pixels):
    path = write_video(tmp_path / name, moving_square(11), codec, pixels)
    assert [column_of(result) for result in Pipeline(detector, path)] == [number % 8 for number in range(11)]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_good_frames_after_a_bad_one_near_the_end_are_kept(tmp_path, name, codec):
    items = items_of(write_video(tmp_path / name, moving_square(8), codec, spoil=[6]))
    assert [getattr(item, "kind", "good") for item in items] == ["good"] * 6 + ["corrupt", "good"]


def test_a_title_in_an_old_encoding_is_no_obstacle(tmp_path):
    path = write_video(
        tmp_path / "a.avi", moving_square(3), prepare=lambda file, _: file.metadata.update(title="cafe")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert [item.time * RATE for item in items_of(path)] == pytest.approx(
        np.arange(3) + items_of(path)[0].time * RATE
    )


@pytest.mark.parametrize("value_range", ["MPEG", "JPEG"])
def test_a_videos_own_colour_matrix_and_range_are_used(cpu_device, tmp_path, value_range):
    colour = np.full((16, 16, 3), (200, 40, 90), np.uint8)
    picture = av.VideoFrame.from_ndarray(colour, "rgb24").reformat(
        format="yuv420p", dst_colorspace="ITU709", dst_color_range=value_range
    )
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("libx264", RATE, {"qp": "0"}, width=16, height=16)
        stream.colorspace, stream.color_range = 1, av.video.reformatter.ColorRange[value_range]
        file.mux(stream.encode(picture) + stream.encode(None))
    (item,) = items_of(tmp_path / "a.mkv")
    found = Preprocess(taking(cpu_device), (16, 16), scale=1)(item.data).numpy()
    np.testing.assert_allclose(found[0, :, 8, 8], colour[0, 0], atol=2)


def test_a_phones_sideways_video_is_turned_upright(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.ascontiguousarray(np.rot90(scene(5)))])
    upright, quarter_turn = (
        [a, b, 0, c, d, 0, 0, 0, 1 << 14] for a, b, c, d in ((1, 0, 0, 1), (0, 1, -1, 0))
    )
    before, after = ((np.array(matrix) << 16).astype(">i4").tobytes() for matrix in (upright, quarter_turn))
    path.write_bytes(after.join(path.read_bytes().rsplit(before, 1)))  # the track's matrix follows the film's
    assert [column_of(result) for result in Pipeline(detector, path)] == [5]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_then_mirrored_as_it_says(tmp_path, turns, mirrored):
    def flag(_, stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    (item,) = items_of(write_video(tmp_path / "a.mp4", [scene(5)], "libx264rgb", "rgb24", prepare=flag))
    expected = np.rot90(scene(5), turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_allclose(item.data.planes[0].reshape(expected.shape), expected, atol=40)


def test_a_folder_is_read_as_people_number_it_past_a_damaged_file(detector, tmp_path, caplog):
    for number in 10, 2, 1:
        Image.fromarray(scene(number % 7)).save(tmp_path / f"shot {number}.PNG")
    for name in "shot 3.jpg", "notes.txt", "._shot 1.PNG":
        (tmp_path / name).write_text("no picture")
    found = [(result.origin, column_of(result)) for result in Pipeline(detector, tmp_path)]
    assert found == [("shot 1.PNG", 1), ("shot 2.PNG", 2), ("shot 10.PNG", 3)]
    assert ["shot 3.jpg" in message for message in caplog.messages] == [True]


def test_what_is_no_source_is_refused_by_name(tmp_path):
    with pytest.raises(ClinferError, match="holds no images"):
        open_source(tmp_path)
    for name, message in ("a.mp4", "as a video"), ("a.bag", "Can't read the bag"):
        (tmp_path / name).write_text("nothing of the kind")
        with pytest.raises(ClinferError, match=message):
            open_source(tmp_path / name)
    with pytest.raises(ClinferError, match="as a camera"):
        open_source("/dev/null")
    with pytest.raises(ClinferError, match="Streams may be rtsp"):
        open_source("gopher://127.0.0.1/a")


@pytest.fixture
def camera():
    with contextlib.closing(RtspCamera()) as camera:
        yield camera


@pytest.mark.parametrize("trouble", ["switched off", "silent"])
def test_a_lost_camera_is_found_again_and_its_password_is_never_logged(
    detector, camera, caplog, capfd, monkeypatch, trouble
):
    caplog.set_level(logging.DEBUG)
    if trouble == "silent":
        monkeypatch.setattr(video, "_SILENCE_SECONDS", 1.5)
    columns = []

    def come_back(source, index, problem):
        logging.warning("%s: %s", source, problem.message)
        if columns and pipeline.report().disconnected > 1:
            camera.column, camera.is_silent = 5, False
            camera.switch_on()

    for result in (pipeline := Pipeline(detector, camera.address, on_problem=come_back)):
        if not columns:
            camera.switch_off() if trouble == "switched off" else setattr(camera, "is_silent", True)
        if columns.append(column_of(result)) or columns[-1] == 5:
            pipeline.stop()
    assert (columns[0], columns[-1]) == (0, 5)
    assert "rtsp://***@127.0.0.1" in caplog.text and "Trying again" in caplog.text
    assert (
        "hunter2" not in f"{caplog.text} {capfd.readouterr()} {pipeline.sources} {result} {result.to_json()}"
    )


def test_a_wrong_password_is_not_tried_again_and_again(detector, camera):
    with pytest.raises(ClinferError, match="refused the user name or password") as caught:
        Pipeline(detector, camera.address.replace("hunter2", "hunter3")).run()
    assert "hunter3" not in str(caught.value) and caught.value.__suppress_context__


def test_a_password_with_reserved_characters_works_when_escaped():
    with contextlib.closing(RtspCamera("admin:p@ss/#1")) as camera:
        source = open_source(camera.address.replace("p@ss/#1", "p%40ss%2F%231"))
        with contextlib.closing(source.read(threading.Event())) as items:
            assert next(items).data.width == 256


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:secret@camera:554/live", "rtsp://***@camera:554/live"),
        ("rtsp://admin:se@cr/et#@camera/live", "rtsp://***@camera/live"),
        ("rtsp:/admin:secret@camera", "rtsp:/***@camera"),
        ("http://camera/video.cgi?user=me&pwd=secret", "http://camera/video.cgi?user=***&pwd=***"),
        ("rtsp://camera/user=me_password=secret_channel=1", "rtsp://camera/user=me_password=***"),
        ("rtsp://camera/live", "rtsp://camera/live"),
    ],
)
def test_passwords_are_hidden_wherever_cameras_put_them(address, shown):
    assert without_password(address) == shown


def test_a_video_on_a_web_server_is_read_once_and_whole(detector, tmp_path):
    write_video(tmp_path / "a.mkv", moving_square(8))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        results = list(Pipeline(detector, f"http://127.0.0.1:{server.server_port}/a.mkv"))
        server.shutdown()
    assert [*map(column_of, results)] == list(range(8))


def write_bag(path):
    """Padded BGR images on /front, the second of them cut short, and JPEGs on /back."""
    is_first = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_first else Stores.ROS2_HUMBLE)
    raw, packed = (store.types[f"sensor_msgs/msg/{name}"] for name in ("Image", "CompressedImage"))
    storage = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if is_first else rosbag2.Writer(path, version=9, storage_plugin=storage) as bag:
        links = [
            bag.add_connection(topic, kind.__msgtype__, typestore=store)
            for topic, kind in (("/front", raw), ("/back", packed))
        ]
        for number, picture in enumerate(moving_square(3)):
            stamp = store.types["builtin_interfaces/msg/Time"](100 + number, 500_000_000)
            header = store.types["std_msgs/msg/Header"](*[number] * is_first, stamp, "lens")
            rows = np.pad(picture[..., ::-1].reshape(128, -1), ((0, 0), (0, 16)))
            Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG")
            messages = (
                raw(
                    header,
                    128,
                    256,
                    "bgr8",
                    0,
                    rows.shape[1],
                    rows.reshape(-1)[: 99 if number == 1 else None],
                ),
                packed(header, "jpeg", np.frombuffer(jpeg.getvalue(), np.uint8)),
            )
            for link, message in zip(links, messages, strict=True):
                serialise = store.serialize_ros1 if is_first else store.serialize_cdr
                bag.write(link, number + 1, serialise(message, link.msgtype))
    return path


@pytest.mark.parametrize("name", ["ros1.bag", "sqlite", "mcap"])
def test_bags_give_their_frames_with_each_headers_time(detector, tmp_path, name):
    bag = write_bag(tmp_path / name)
    with pytest.raises(ClinferError, match=r"/back, /front\. Choose one"):
        open_source(bag)
    front = Pipeline(detector, open_source(bag, topic="/front"))
    found = [(result.time, result.origin, *result.decision.labels, column_of(result)) for result in front]
    assert found == [(100.5, "lens", "red", 0), (102.5, "lens", "red", 2)]
    assert front.report().corrupt == 1
    alone = next(bag.glob("*.mcap"), None) or next(bag.glob("*.db3"), bag)
    assert [*map(column_of, Pipeline(detector, open_source(alone, topic="/back")))] == [0, 1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_address_may_come_from_a_file_as_people_save_it(tmp_path, encoding):
    with contextlib.closing(RtspCamera()) as camera:
        (tmp_path / "door").write_text(f'# the front door\r\n"{camera.address}" \r\n\r\n', encoding)
        frames = open_source(f"@{tmp_path / 'door'}").read(threading.Event())
        with contextlib.closing(frames):
            assert next(frames).data.width == 256


@pytest.mark.parametrize(
    "text", ["", "admin:hunter2@127.0.0.1/live", "rtsp://a:hunter2@127.0.0.1/1\nhunter2"]
)
def test_what_is_no_address_is_refused_without_being_shown(monkeypatch, tmp_path, text):
    monkeypatch.setenv("DOOR", text)
    (tmp_path / "door").write_text(text)
    for name in "env:DOOR", f"@{tmp_path / 'door'}":
        with pytest.raises(ClinferError, match="only one address") as refusal:
            open_source(name)
        assert "hunter2" not in str(refusal.value)
    monkeypatch.delenv("DOOR")
    with pytest.raises(ClinferError, match="DOOR is not set"):
        open_source("env:DOOR")
