"""Uploads by the real Hub client to a mock server on loopback."""

import base64
import http.server
import json
import threading

import pytest
from support import finish, toy_config

TOKEN = "hf_made_up_for_this_test"


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(data := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        repo = "/".join(self.path.partition("?")[0].split("/")[3:5])
        found = self.server.repos.get(repo)
        if self.path == "/api/whoami-v2":
            role = "write" if self.headers["Authorization"] == f"Bearer {TOKEN}" else "read"
            return self.answer({"auth": {"accessToken": {"role": role}}})
        if found and "/tree/" in self.path:
            return self.answer([{"type": "file", "path": name, "size": 1, "oid": "a"} for name in found["files"]])
        self.answer({"id": repo, "private": found["private"]} if found else {}, 200 if found else 404)

    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["Content-Length"])), self.server.repos
        repo = "/".join(self.path.split("/")[3:5])
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or b'"denied"' in body:
            return self.answer({"error": "You may not do that"}, 403)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo, private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if repo in repos else 200
            repos.setdefault(repo, {"private": private or asked.get("private", False), "files": {}})
            return self.answer({"url": f"{self.server.url}/{repo}"}, status)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.answer({"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in files]})
        if "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del repos[repo]["files"][line["value"]["path"]]
            repos[repo]["files"] |= {file["path"]: base64.b64decode(file["content"]) for file in added}
            return self.answer({"commitUrl": f"{self.server.url}/{repo}/commit/{'a' * 40}", "commitOid": "a" * 40})
        self.answer({})

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": TOKEN}
        server.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_a_bad_name_a_missing_login_or_a_token_in_the_config_is_refused(project, monkeypatch):
    run = project.train(toy_config()).folder
    before = sorted(run.iterdir())
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    for name in ("just-a-name", "me/a--b", "me/x.git", "a/b/c"):
        assert "OWNER/NAME" in project.refused("-r", run, "--push", name, script="export")
    assert "hf auth login" in project.refused("-r", run, "--push", "me/x", script="export")
    assert "hf auth login" in project.refused(toy_config(trainer={"push_to_hub": "me/x"}))
    assert "trainer.push_to_hub.token" in project.refused(
        toy_config(trainer={"push_to_hub": {"repo": "a/b", "token": "x"}})
    )
    assert sorted(run.iterdir()) == before and list(run.parent.iterdir()) == [run]
    project.train(toy_config(trainer={"push_to_hub": "me/x"}), "--debug")  # which uploads nothing


def test_uploads_are_private_unless_asked_and_hold_no_token(project, hub):
    run, folder = project.train(toy_config()).folder, project.root / "out"
    earlier = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "tokenizer.json", "spiece.model"]
    hub.repos["me/used"] = {"private": True, "files": dict.fromkeys([*earlier, "notes.txt", "onnx/model.bin"], b"")}
    jobs = [
        ["export", "-r", run, "--push", "me/used"],
        ["export", "-r", run, "-o", folder, "--push", "me/first"],
        ["export", "-r", run, "--push", "me/open", "--public"],
        ["train", toy_config(trainer={"push_to_hub": "me/trained"})],
        ["train", toy_config(trainer={"push_to_hub": {"repo": "me/shown", "public": True}})],
        ["export", "-r", run, "--push", "me/first"],
    ]
    output = finish(project.launch(*jobs, env=hub.env))
    assert set(hub.repos.pop("me/used")["files"]) == {
        "notes.txt",
        "onnx/model.bin",
        *(p.name for p in folder.iterdir()),
    }
    privacy = {name: repo["private"] for name, repo in hub.repos.items()}
    assert privacy == {"me/first": True, "me/open": False, "me/trained": True, "me/shown": False}
    assert hub.repos["me/first"]["files"] == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert hub.repos["me/trained"]["files"]["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert TOKEN not in output
    assert not [path for path in project.root.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.exhaustive
def test_a_refused_upload_keeps_the_run_and_says_how_to_retry(project, hub):
    hub.repos["me/public"] = {"private": False, "files": {}}
    denied = project.launch(["train", toy_config(trainer={"push_to_hub": "me/denied"})], env=hub.env)
    output = finish(denied, status=1)
    assert "Try again with: python export.py -r" in output and "Traceback" not in output
    public = project.launch(["export", "-r", project.saved / "ckpt.pth", "--push", "me/public"], env=hub.env)
    assert "exists and is public" in finish(public, status=2)
    assert not hub.repos["me/public"]["files"]


def test_a_read_only_token_stops_the_run_before_it_trains(project, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_reading")
    assert "token is read-only" in project.refused(toy_config(trainer={"push_to_hub": "me/x"}))
    assert not list(project.saved.rglob("*.pth"))
