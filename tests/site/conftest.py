import shutil
from contextlib import ExitStack

import pytest

from benchmarks.camera_rig import Publisher, RtspServer, write_clip
from tests.networks import scene
from tests.site.running import RATE


@pytest.fixture(scope="session")
def rtsp(tmp_path_factory):
    """Gives a real camera's address. `red` and `green` each show one cell of that colour."""
    if not shutil.which("mediamtx"):
        pytest.skip("mediamtx is not on PATH")
    folder = tmp_path_factory.mktemp("clips")
    clips = {colour: [scene({(1, 2): colour})] * 30 for colour in ("red", "green")}
    with ExitStack() as stack:
        server = stack.enter_context(RtspServer(login=("me", "secret")))
        for name, frames in clips.items():
            clip = write_clip(folder / f"{name}.ts", frames, RATE, g="3", qp="5")
            stack.enter_context(Publisher(server, name, clip, RATE))
        yield lambda name: server.url(name).replace("//", "//me:secret@")
