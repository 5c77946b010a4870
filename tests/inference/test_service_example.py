"""The HTTP service in docs/examples, on a real server."""

import io
import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from PIL import Image

import detkit
from tests.runs import ROOT


@pytest.fixture(scope="module")
def post(trained):
    example = runpy.run_path(str(ROOT / "docs/examples/python/serve.py"))
    app = example["make_app"](str(trained.best_checkpoint), 0.1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/predict"
        yield lambda **request: httpx.post(url, timeout=60, trust_env=False, **request)
        server.should_exit = True
        thread.join()


def test_concurrent_uploads_each_get_their_own_objects(post, trained, shapes):
    photos = sorted(shapes.glob("images/val_*")) * 2
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(
            lambda path: post(files={"image": (path.name, path.read_bytes())}), photos
        )
    for photo, reply in zip(photos, replies, strict=True):
        expected = detkit.Predictor(trained.best_checkpoint, 0.1)(photo).records()
        objects = reply.json()["objects"]
        assert objects and all(own.pop("polygons") for own in objects)
        assert objects == [own | {"image": photo.name} for own in expected]


def test_bad_uploads_are_refused_and_the_service_goes_on(post, shapes):
    photo = (shapes / "images/val_001.jpg").read_bytes()
    Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    cases = {
        b"text": 422,
        photo[:900]: 422,
        huge.getvalue(): 413,
        bytes(20_000_001): 413,
        photo: 200,
    }
    for content, status in cases.items():
        assert post(files={"image": ("a.jpg", content)}).status_code == status
