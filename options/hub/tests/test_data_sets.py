"""--data OWNER/NAME, through the real libraries and a mock of the Hub."""

import hashlib
import http.server
import io
import json
import threading
import urllib.parse

import datasets
import pytest
from support import finish, last, topic_rows
from tiny_classifier import tiny

from utils.text.files import locate

COMMIT = "c0ffee" * 6 + "abcd"
NAMES = ["fish", "cats", "dogs"]


def parquet(count, seed, labelled=True):
    texts, labels = zip(*topic_rows(count, seed), strict=True)
    columns = {"text": texts, "label": [NAMES.index(label) if labelled else -1 for label in labels]}
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=NAMES))
    datasets.Dataset.from_dict(columns, features).to_parquet(file := io.BytesIO())
    return file.getvalue()


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        files = self.server.files
        asked = self.rfile.read(int(self.headers.get("Content-Length") or 0)).decode()
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        body = None
        if "/me/pets" not in path:
            pass
        elif "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/paths-info/" in path:
            body = [entry for entry in entries if entry["path"] in asked]
        elif path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            body = entries
        elif "/tree/" not in path:
            body = {"id": "me/pets", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

        data = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", len(data))
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "/me/pets" in path else "RepoNotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.mark.exhaustive
def test_a_data_set_is_read_by_name_with_its_splits_and_label_names(project, topics):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        parts = {"train": parquet(30, 0), "validation": parquet(12, 1), "test": parquet(9, 2, labelled=False)}
        server.files = {f"{split}.parquet": data for split, data in parts.items()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(project.root / "hf"),
            "HF_HUB_CACHE": str(project.root / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        config = tiny(topics, name="pets")
        output = finish(project.launch(["train", config, "--data", "me/pets", "--run-id", "a"], env=env))
        missing = finish(project.start("train.py", config, "--data", "me/none", env=env), status=2)
        server.shutdown()
    checkpoint = last(project.saved / "pets/a")
    assert checkpoint["data_loader"]["label_names"] == ["cats", "dogs", "fish"]
    assert (checkpoint["training_size"], checkpoint["validation_size"]) == (30, 12)
    assert "test split of me/pets has no labels" in output
    assert "me/none is no file here" in missing
    assert "on the validation data" in project.run("test", "-r", project.saved / "pets/a").err  # with the Hub gone


@pytest.mark.parametrize("name", ["data/typo", "typo/train.csv", "a/b/c", "./typo", "typo", "~/typo"])
def test_a_mistyped_path_is_not_taken_for_a_data_set(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert "://" not in locate(name)
    assert locate("me/pets:small@v1") == "hf://datasets/me/pets:small@v1"
