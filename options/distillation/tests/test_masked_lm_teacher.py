import numpy as np
import torch.nn.functional as F
import transformers
from support import topic_rows
from torch.distributions import Categorical, kl_divergence

from options.distillation.tests.teachers import assert_resumes_and_cuts, assert_same_gradients, built, taught
from recipes.masked_lm.tests.tiny import tiny, write_corpus


def test_a_masked_lm_learns_from_the_teacher_at_the_masked_positions(project):
    config = tiny(write_corpus(project.root), trainer={"epochs": 1})
    run = project.train(config).folder
    teacher = transformers.AutoModelForMaskedLM.from_pretrained(project.export(run)[0])
    with built(project, taught(config, checkpoint=run, temperature=1)) as trainer:
        batch = trainer.data_loader.load(np.arange(6), 1)
        chosen = batch.target != -100
        logits = trainer.model.transformer(batch.data["input_ids"]).logits[chosen]
        by_teacher = teacher(batch.data["input_ids"]).logits[chosen].detach()
        soft = kl_divergence(Categorical(logits=by_teacher), Categorical(logits=logits)).mean()
        assert_same_gradients(trainer, [batch], (F.cross_entropy(logits, batch.target[chosen]) + soft) / 2)

    assert "every row is" in project.refused(taught(config, project.root / "test.txt", checkpoint=run))
    (unlabelled := project.root / "more.txt").write_text("".join(f"{text}\n" for text, _ in topic_rows(15, 9)))
    assert_resumes_and_cuts(project, taught(config, unlabelled, checkpoint=run))
    config["tokenizer"]["args"]["vocab_size"] = 70
    assert "needs one vocabulary" in project.refused(taught(config, checkpoint=run))
