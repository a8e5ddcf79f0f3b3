"""The commands of docs/tutorial.md, as printed, in one shell. Only curl is replaced, by a copy of what it fetches."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from new_project import template_files

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
# It answers only for the address that configs/banking77.json downloads from.
FAKE_CURL = 'curl() { cat "$COPY/${2#"$ADDRESS/"}"; }'


def shell_script():
    """Return the page's commands in order, with one that writes each file that the reader is told to save."""
    lines = ["set -euo pipefail", FAKE_CURL]
    for name, language, code in re.findall(r"(?:`(\S+)`:\n\n)?```(bash|python)\n(.*?)```", PAGE, re.DOTALL):
        lines.append(code if language == "bash" else f"cat > {name} <<'END'\n{code}END")
    return "\n".join(lines)


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_tutorial_ends_with_a_served_model_that_agrees_with_its_checkpoint(public_data, tmp_path, monkeypatch):
    template, project = tmp_path / "firelighter", tmp_path / "top-ups"
    for name in [*template_files(), "new_project.py"]:
        (template / name).parent.mkdir(parents=True, exist_ok=True)
        (template / name).write_bytes((ROOT / name).read_bytes())
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "COPY": str(public_data.resolve() / "banking77"),
        "ADDRESS": json.loads((ROOT / "configs/banking77.json").read_bytes())["data_loader"]["args"]["data_dir"],
    }
    done = subprocess.run(["bash", "-c", shell_script()], cwd=template, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    served, predicted = done.stdout.splitlines()[-2:]
    assert served == json.loads(predicted)["prediction"] == "top_up_by_cash_or_cheque"
    assert f"```text\n{served}\n" in PAGE

    # Each correction changes a row that the first report doubts, to the label that it suggests.
    before, after = ((project / "data" / name).read_text().splitlines() for name in ("train.csv.bak", "train.csv"))
    mended = {(line, new.rpartition(",")[2]) for line, new in enumerate(after, 1) if new != before[line - 1]}
    doubted = json_lines(project / "saved/top-ups/first/test/label_errors.jsonl")
    assert len(mended) == 6
    assert mended <= {(row["line"], row["suggested"]) for row in doubted if row["split"] != "test"}

    monkeypatch.chdir(project)
    classify = runpy.run_path("serve.py")["classify"]
    rows = json_lines(project / "saved/top-ups/second/test/predictions.jsonl")
    answers = [(classify(row["text"]), row) for row in rows]
    assert len(rows) == 360
    assert sum(answer == row["prediction"] for answer, row in answers) >= 0.98 * len(rows)  # int8 may tip a close call
    assert sum(answer == row["label"] for answer, row in answers) >= 0.93 * len(rows)
