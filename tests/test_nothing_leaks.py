"""Secrets stay out of a run's files, others' runs read and send nothing, and no input changes in silence."""

import base64
import json
import shutil

import pytest
from support import last, topic_rows, write_csv
from test_sources import server  # noqa: F401
from tiny_classifier import tiny

from data_loader.sources import find_files
from utils.addresses import with_secrets, without_secrets


@pytest.fixture
def serve(server, tmp_path):  # noqa: F811
    def serve(name, rows):
        server.files[f"/{name}"] = write_csv(tmp_path / "served.csv", rows).read_bytes()
        return f"{server.url}/{name}"

    serve.server = server
    return serve


def holding(text, folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_a_signature_reaches_the_server_and_nothing_else(project, serve, monkeypatch):
    train, test = (
        serve(name, topic_rows(45, seed)) + "?se=1&sig=SECRET" for seed, name in enumerate(["a.csv", "b.csv"])
    )
    monkeypatch.setattr("sys.argv", ["train.py", "--data", train])
    result = project.train_until(3, tiny(project.root), "--data", train)
    tested = project.run("test", "-r", result.folder, "--data", test)
    project.run("export", "-r", result.folder, "-o", project.root / "exported")
    missing = project.run("train", tiny(project.root), "--data", train.replace("a.csv", "none.csv"), status=2)
    assert set(serve.server.queries) == {"se=1&sig=SECRET"}
    assert "SECRET" not in result.err + tested.err + missing.err
    assert not holding("SECRET", project.root)

    # A new process does not know it. It resumes from the download, or else asks for the address.
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setattr("utils.addresses._whole_addresses", {})
    project.train_until(4, "-r", result.folder)
    shutil.rmtree(project.root / "cache")
    assert "address again" in project.refused("-r", result.folder)
    project.train("-r", result.folder, "--data", train)


def test_a_password_and_the_query_of_a_folder_are_sent_too(serve):
    serve("a.csv", topic_rows(3, 0))
    folder = without_secrets(serve.server.url.replace("//", "//me:SECRET@") + "/?token=SECRET")
    assert "SECRET" not in folder and find_files(folder, "a.csv")[0].name == "a.csv"
    assert serve.server.requests == [("GET", "/a.csv", "Basic " + base64.b64encode(b"me:SECRET").decode())]
    assert serve.server.queries == ["token=SECRET"]


def test_a_new_run_gets_today_s_file_and_a_resume_keeps_its_own(project, serve):
    def rows_of(result):
        return last(result.folder)["training_size"]

    url = serve("train.csv", topic_rows(40, 0))
    stopped = project.train_until(2, tiny(project.root), "--data", url)
    serve("train.csv", topic_rows(80, 1))
    assert rows_of(project.train(tiny(project.root), "--data", url)) == 72
    assert rows_of(project.train("-r", stopped.folder)) == 36
    serve.server.status = 503
    assert rows_of(project.train(tiny(project.root), "--data", url)) == 72


@pytest.mark.parametrize("is_folder", [False, True])
def test_someone_else_s_run_reads_only_files_that_it_has_seen(project, topics, is_folder):
    folder = project.train_until(3, tiny(topics)).folder
    theirs = shutil.copytree(folder, project.root / "inbox/run")
    if not is_folder:
        theirs = shutil.copy(folder / "checkpoint-step3.pth", project.root / "inbox/theirs.pth")
    project.run("test", "-r", theirs)

    with (topics / "test.csv").open("a") as file:
        file.write("PRIVATE note,cats\n")
    assert "--data" in project.refused("-r", theirs, script="test")
    resumed = project.train("-r", theirs, "--set", f"trainer.save_dir={project.root}/inbox").folder
    assert "--data" in project.refused("-r", resumed, script="test")
    assert not holding("PRIVATE", project.root / "inbox")
    project.run("test", "-r", resumed, "--data", topics / "test.csv")

    with (topics / "train.csv").open("a") as file:
        file.write("PRIVATE note,cats\n")
    longer = ["-r", resumed, "--set", "trainer.epochs=2"]
    assert "train.csv" in project.refused(*longer)
    project.train(*longer, "--set", f"data_loader.args.data_dir={topics}")


def test_someone_else_s_checkpoint_fetches_no_address(project, serve):
    folder = project.train(tiny(project.root), "--data", serve("train.csv", topic_rows(40, 0))).folder
    theirs = shutil.copy(folder / "model_best.pth", project.root / "theirs.pth")
    shutil.rmtree(project.root / "cache")
    serve.server.requests.clear()
    assert "--data" in project.refused("-r", theirs, script="test")
    assert not serve.server.requests


def test_a_copied_run_folder_uploads_nothing_and_writes_only_in_itself(project, topics, monkeypatch):
    monkeypatch.setattr("options.hub.upload.check_can_push", lambda *_: None)
    folder = project.train_until(3, tiny(topics, trainer={"push_to_hub": "sender/model"})).folder
    theirs = shutil.copytree(folder, project.root / "inbox/run")
    shutil.rmtree(project.saved)
    monkeypatch.setattr("options.hub.export_flags", None)
    monkeypatch.chdir(theirs.parent)
    assert project.train("-r", theirs).folder == theirs
    assert not project.saved.exists()


def test_one_run_id_means_one_set_of_data_and_first_weights(project, topics):
    project.train(tiny(topics), "--run-id", "parent")
    command = [tiny(topics), "--run-id", "child", "--init", project.saved / "best.pth"]
    project.train_until(3, *command)
    project.train(*command)  # by now the link is the child's own
    project.train(tiny(topics), "--run-id", "other")
    assert "--init" in project.refused(*command)

    write_csv(topics / "train.csv", topic_rows(48, 0))
    assert "train.csv" in project.refused(tiny(topics), "--run-id", "parent")


def test_a_resume_takes_reading_settings_that_give_the_same_rows(project, topics):
    folder = project.train_until(2, tiny(topics, data_loader={"args": {"columns": ["text", "label"]}})).folder
    settings = {"delimiter": ",", "quoting": "csv", "skip_rows": 0, "format": "csv", "skip_empty": True}
    project.train_until(3, "-r", folder, *(f"--set=data_loader.args.{k}={json.dumps(v)}" for k, v in settings.items()))
    assert "other rows" in project.refused("-r", folder, "--set", "data_loader.args.skip_rows=5")


def test_a_prompt_that_mentions_an_address_is_left_as_it_is():
    args = {"prompt": "See https://example.com/help?topic=cats for {text}", "data_dir": "https://example.com/?sig=1"}
    hidden = without_secrets(args, keep_prose=True)
    assert hidden["prompt"] == args["prompt"] and "sig" not in hidden["data_dir"]


@pytest.mark.parametrize(
    "address",
    ["http://h/my data.csv?sig=SECRET", "http://me:p@SECRET@h/a.csv", "http://h/a.csv?as=UTF-8''a&sig=SECRET"],
)
def test_an_odd_address_is_hidden_and_given_back_whole(address):
    hidden = without_secrets(address, keep_prose=True)
    assert "SECRET" not in hidden + without_secrets(f"--data={address}")
    assert with_secrets(hidden) == address
