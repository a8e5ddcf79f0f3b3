"""A signed address works in a sweep's processes, and its secret is written nowhere."""

import functools
import http.server
import json
import threading

import pytest
from tiny_classifier import tiny

SECRET = "INVENTED123"


class Signed(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        return super().do_GET() if SECRET in self.path else self.send_error(403)

    def log_message(self, *args):
        pass


@pytest.fixture
def url(topics, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(tmp_path / "out/cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Signed, directory=topics)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_secret_reaches_the_workers_and_no_file_or_output(project, topics, url):
    out = project.root / "out"
    config = tiny(topics, data_loader={"args": {"sha256": None}}, trainer={"max_steps": 1})
    valid = json.dumps([f"{url}/{name}.csv?sig={SECRET}{name}" for name in ("valid", "test")])
    data = ["--data", f"{url}/train.csv?sig={SECRET}", "--grid", f"data_loader.data_files.valid={valid}"]
    results = [project.run("sweep", config, "-o", out / "sweep", *data)]

    # An earlier release kept the whole address in a run's config.
    old = next(out.glob("sweep/runs/*/*/config.json"))
    as_written = old.read_text()
    old.write_text(as_written.replace("?hidden=", f"?sig={SECRET}"))
    results.append(project.run("compare", out / "sweep", "-o", out / "comparison"))
    old.write_text(as_written)

    assert all("valid.csv" in result.out and SECRET not in result.out + result.err for result in results)
    assert not [path for path in out.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
