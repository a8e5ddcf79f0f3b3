"""Folders, globs and downloads. The web and the Hub are stood in for by a server on loopback."""

import hashlib
import http.server
import json
import threading
from collections import Counter

import pytest
from support import finish, free_port

from data_loader.readers import read_records
from data_loader.sample_data import AREAS
from data_loader.sources import find_files
from utils.errors import DataError

CONTENT = b"text,label\n" + b"some words,a\n" * 20_000
DIGEST = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c0ffee" * 6 + "abcd"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append((self.command, path, self.headers.get("Authorization")))
        server.queries.append(self.path.partition("?")[2])
        body, status = server.files.get(path, b""), 200 if path in server.files else 404
        self.send_response(server.status or status)
        for header in [("Content-Length", len(body)), ("ETag", hashlib.sha1(body).hexdigest())]:
            self.send_header(*header)
        self.send_header(*(("X-Repo-Commit", COMMIT) if status == 200 else ("X-Error-Code", "RepoNotFound")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if server.cut_short else body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cut_short = {"/d/a%20b.csv": CONTENT}, [], False
        server.status, server.queries = None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_folders_globs_and_lists(tmp_path):
    (folder := tmp_path / "my [data] 한글").mkdir()
    for name in ("part-10.csv", "part-2.CSV.gz", "part-1.csv", "[x].tsv", ".hidden.csv", "README.md"):
        (folder / name).touch()

    def names(patterns, base=folder):
        return [file.name for file in find_files(str(base), patterns)]

    assert names("part-*") == ["part-1.csv", "part-2.CSV.gz", "part-10.csv"]
    assert names(["[x].tsv", "part-[1].csv"]) == ["[x].tsv", "part-1.csv"]
    assert names(folder.name, tmp_path) == ["[x].tsv", "part-1.csv", "part-2.CSV.gz", "part-10.csv"]
    assert names(f"{folder}/*.tsv", "sample://unused") == ["[x].tsv"]
    with pytest.raises(DataError, match=r"no file .*\*\.json"):
        names("*.json")
    with pytest.raises(DataError, match=r"no file .*prat-1\.csv\. Did you mean 'part-1\.csv'"):
        names("prat-1.csv")
    with pytest.raises(DataError, match="sha256"):
        find_files(str(folder), "part-1.csv", {"part-1.csv": DIGEST})


def test_a_download_is_checked_and_cached(server):
    with pytest.raises(DataError, match=f"has the sha256 {DIGEST}"):
        find_files(f"{server.url}/d", "a b.csv", {"a b.csv": "0" * 64})
    for _ in range(2):
        (file,) = find_files(f"{server.url}/d/", "a b.csv", {"a b.csv": DIGEST.upper()})
        assert (file.name, file.read_bytes()) == ("a b.csv", CONTENT)
    assert len(server.requests) == 2
    file.unlink()
    assert find_files(None, f"{server.url}/d/a b.csv")[0].read_bytes() == CONTENT


def test_an_interrupted_download_is_never_used(server):
    server.cut_short = True
    with pytest.raises(DataError, match="connection closed"):
        find_files(f"{server.url}/d", "a b.csv")
    server.cut_short = False
    assert find_files(f"{server.url}/d", "a b.csv")[0].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<!DOCTYPE html>", "HTML page"),
        (200, "\n<html>".encode("utf-8-sig"), "HTML page"),
        (200, "<html>".encode("utf-16"), "HTML page"),
        (200, b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (200, b"", "an empty file"),
        (202, b"", "answered 202"),
    ],
)
def test_what_is_not_the_data_is_not_cached(server, status, body, message):
    server.status, server.files["/d/a%20b.csv"] = status, body
    with pytest.raises(DataError, match=message):
        find_files(f"{server.url}/d", "a b.csv")
    server.status, server.files["/d/a%20b.csv"] = None, CONTENT
    (file,) = find_files(f"{server.url}/d", "a b.csv")
    assert file.read_bytes() == CONTENT


def test_with_no_network_the_message_says_what_to_put_where(server, tmp_path):
    url = f"http://127.0.0.1:{free_port()}/train.csv"
    with pytest.raises(DataError, match=f"Could not download {url}") as error:
        find_files(None, url)
    place = tmp_path / str(error.value).partition("put it at ")[2].partition(", or")[0]
    place.parent.mkdir(exist_ok=True)
    place.write_bytes(CONTENT)
    assert find_files(None, url) == [place]
    with pytest.raises(DataError, match="404"):
        find_files(server.url, "none.csv")


HUB_USER = """
from data_loader.sources import find_files
from utils.errors import UserError
from utils.pretrained import load_tokenizer
for pattern in ("data/a.csv", "data/a.csv", "data/*.csv"):
    print("found", [(file.name, file.stat().st_size) for file in find_files("hf://datasets/me/set", pattern)])
for attempt in (lambda: find_files("hf://datasets/me/none", "a.csv"), lambda: load_tokenizer("me/none", "name")):
    try:
        attempt()
    except UserError as error:
        print(error)
"""


@pytest.mark.exhaustive
def test_hub_data_sets_through_the_real_client(server, project):
    """In a process of its own, as the client reads its address at import."""
    names = ["data/a.csv", "data/b.csv", "README.md"]
    tree = [{"type": "file", "path": n, "size": len(CONTENT), "oid": hashlib.sha1(CONTENT).hexdigest()} for n in names]
    info = {"id": "me/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
    for revision in ("main", COMMIT):
        server.files |= {f"/datasets/me/set/resolve/{revision}/{name}": CONTENT for name in names}
        server.files[f"/api/datasets/me/set/revision/{revision}"] = json.dumps(info).encode()
        server.files[f"/api/datasets/me/set/tree/{revision}"] = json.dumps(tree).encode()
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(project.root), "HF_TOKEN": "hf_made_up", "HF_HUB_OFFLINE": "0"}
    output = finish(project.start("-c", HUB_USER, env=env | {"HF_HUB_CACHE": str(project.root / "hub")}))
    size = len(CONTENT)
    assert output.count(f"found [('a.csv', {size})]") == 2
    assert f"found [('a.csv', {size}), ('b.csv', {size})]" in output
    assert "hf download me/none --repo-type dataset --local-dir DIR" in output
    assert "hf download me/none --local-dir DIR" in output
    fetches = [request for request in server.requests if request[0] == "GET" and request[1].endswith("data/a.csv")]
    assert [token for _, _, token in fetches] == ["Bearer hf_made_up"]


def test_the_sample_has_every_area_and_no_text_twice():
    splits = [list(read_records(*find_files("sample://topics", f"{name}.csv"))) for name in ("train", "valid", "test")]
    texts = [row["text"].casefold() for rows in splits for row in rows]
    assert len(set(texts)) == len(texts) > 2000
    assert all(Counter(row["label"] for row in rows).keys() == AREAS.keys() for rows in splits)
    with pytest.raises(DataError, match="Did you mean 'topics'"):
        find_files("sample://topic", "train.csv")
