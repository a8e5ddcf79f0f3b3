"""A run keeps the teacher that it began with, whatever becomes of saved/best.pth and of the teacher's own run."""

import json
import shutil
from pathlib import Path

import pytest
from support import assert_same_run, last
from tiny_classifier import tiny

from options.distillation.tests.teachers import taught


def teacher_of(run):
    return Path(json.loads((run / "config.json").read_text())["trainer"]["teacher"]["checkpoint"])


@pytest.fixture
def teacher(project, topics):
    return project.train(tiny(topics, trainer={"monitor": "min val_loss"})).folder


def test_the_link_is_never_taken_for_the_student(project, topics, teacher):
    config = taught(tiny(topics), checkpoint=project.saved / "best.pth")
    student = project.train_until(2, config, "--run-id", "a").folder
    assert teacher_of(student) == teacher / "model_best.pth"
    assert str(teacher) in project.refused(config)
    project.train(config, "--run-id", "a")
    assert_same_run(student, project.train("-c", student / "config.json").folder)

    assert "teacher.weight" in project.refused(taught(tiny(topics), checkpoint=teacher, weight=0), "--run-id", "b")
    assert not student.with_name("b").exists()


@pytest.mark.parametrize("link", ["ckpt.pth", "best.pth"])
@pytest.mark.quick_cases(1)
def test_a_student_resumes_after_its_teacher_has_trained_on(project, topics, teacher, link):
    student = project.train_until(2, taught(tiny(topics), checkpoint=project.saved / link)).folder
    reference = project.train("-c", student / "config.json").folder
    project.train("-r", teacher, "--set", "trainer.epochs=3", "--set", "trainer.keep_checkpoints=1")
    project.train("-r", student)
    assert_same_run(student, reference)


def test_a_run_with_no_checkpoint_yet_needs_neither_the_link_nor_the_teachers_folder(project, topics, teacher):
    shutil.rmtree(teacher)
    student = project.train(taught(tiny(topics), checkpoint=project.saved / "best.pth")).folder
    reference = shutil.copytree(student, project.root / "reference")
    teacher_of(student).unlink()
    for path in [*student.glob("checkpoint-*"), student / "model_best.pth"]:  # as if it was killed before saving
        path.unlink()
    project.train(tiny(topics, seed=1))
    project.train("-r", student)
    assert_same_run(student, reference)


def test_a_teacher_that_names_its_base_model_is_loaded_from_the_copy(project, topics, teacher):
    pytest.importorskip("options.lora")
    config = tiny(topics) | {"tokenizer": None}
    config["model"]["args"] = {"name": str(project.export(teacher)[0]), "lora": {}}
    adapted = project.train(config).folder
    student = project.train_until(2, taught(tiny(topics), checkpoint=adapted)).folder
    shutil.rmtree(adapted)
    assert last(project.train("-r", student).folder)["step"] == 6


@pytest.mark.exhaustive
def test_a_sweep_has_one_teacher(project, topics, teacher):
    pytest.importorskip("options.sweeps")
    sweep = [taught(tiny(topics), checkpoint=project.saved / "best.pth"), "-o", project.root / "sweep"]
    project.run("sweep", *sweep, "--seeds", 1)
    project.train(tiny(topics, seed=1))
    assert "trainer.teacher.checkpoint" in project.refused(*sweep, "--seeds", 2, script="sweep")
