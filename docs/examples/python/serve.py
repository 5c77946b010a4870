"""An HTTP service for a detkit model, on FastAPI: POST a photo to /predict, and get its objects.

pip install fastapi 'starlette>=1.11' python-multipart uvicorn
python serve.py CHECKPOINT [PORT]
curl -F image=@photo.jpg http://127.0.0.1:8000/predict
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, UploadFile
from PIL import Image
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import detkit

MAX_BYTES, MAX_PIXELS = 20_000_000, 50_000_000
MAX_CONNECTIONS = 64  # further ones get status 503


def make_app(checkpoint: str, score_threshold: float = 0.5) -> FastAPI:
    # One thread, as the model uses every core, and a waiting photo stays compressed.
    worker = ThreadPoolExecutor(1)
    predictor = worker.submit(detkit.Predictor, checkpoint, score_threshold).result()
    app = FastAPI(title="Object detection")
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BYTES)

    @app.post("/predict")
    def predict(image: UploadFile) -> dict[str, Any]:  # not async, so it runs in a thread
        if count_pixels(image) > MAX_PIXELS:  # a small file can hold a huge image
            raise HTTPException(413, f"The limit is {MAX_PIXELS:,} pixels.")
        try:
            return worker.submit(describe, predictor, image).result()
        except detkit.InputError as error:
            raise HTTPException(422, str(error)) from None

    return app


def describe(predictor: detkit.Predictor, upload: UploadFile) -> dict[str, Any]:
    found = predictor(upload.file.read())
    objects = found.records()
    for record, parts in zip(objects, found.polygons(tolerance=1), strict=True):
        record["image"] = upload.filename
        record["polygons"] = [[ring.tolist() for ring in rings] for rings in parts]
    return {"height": found.size[0], "width": found.size[1], "objects": objects}


def count_pixels(upload: UploadFile) -> float:
    try:
        width, height = Image.open(upload.file, formats=["JPEG", "PNG", "WEBP", "TIFF"]).size
    except Image.DecompressionBombError:
        return float("inf")
    except (OSError, ValueError):
        raise HTTPException(422, f"{upload.filename} is no JPEG, PNG, WebP or TIFF.") from None
    upload.file.seek(0)
    return width * height


if __name__ == "__main__":
    port = int(sys.argv[2]) if len(sys.argv) > 2 else 8000
    uvicorn.run(make_app(sys.argv[1]), port=port, limit_concurrency=MAX_CONNECTIONS)
