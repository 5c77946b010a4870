"""Names a part of an image file, a frame or a window, so that it can stand as an image itself."""

import re
from pathlib import Path
from typing import NamedTuple

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

_SUFFIX = re.compile(r"(.*?)(?:#frame=(\d+))?(?:#window=(\d+),(\d+),(\d+),(\d+))?", re.DOTALL)


class ImagePart(NamedTuple):
    """A file or its part. As text it is `a.tif`, `a.tif#frame=3` or `a.tif#window=0,0,9,9`."""

    path: Path
    frame: int | None = None  # from 0
    window: Window | None = None

    @classmethod
    def parse(cls, text: str | Path) -> "ImagePart":
        """Undo `str`."""
        match = _SUFFIX.fullmatch(str(text))
        assert match is not None
        path, frame, x1, y1, x2, y2 = match.groups()
        window = (int(x1), int(y1), int(x2), int(y2)) if x1 else None
        return cls(Path(path), int(frame) if frame else None, window)

    def __str__(self) -> str:
        frame = "" if self.frame is None else f"#frame={self.frame}"
        window = "#window={},{},{},{}".format(*self.window) if self.window else ""
        return f"{self.path}{frame}{window}"
