import json

import numpy as np
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

import predict
from options.distillation.tests.teachers import assert_resumes_and_cuts, assert_same_gradients, built, taught
from recipes.tagging.tests.tiny import tagged_sentences, tiny, write_entities


def test_a_tagger_learns_from_the_teacher_at_each_word(project):
    config = tiny(write_entities(project.root))
    teacher = project.train(config).folder
    texts = [" ".join(word for word, _ in sentence) for sentence in tagged_sentences(9, 5)]
    unlabelled = project.root / "more.jsonl"
    unlabelled.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    config["data_loader"]["args"]["types"] = ["product", "place"]  # the other way round
    config = taught(config, unlabelled, name=project.export(teacher)[0])

    model = predict.load(teacher).model
    with built(project, config) as trainer:
        loader = trainer.data_loader
        order = [model.output_names.index(name) for name in trainer.model.output_names]
        assert order != sorted(order)
        labelled, added = loader.micro_batches(np.array([0, 1, 2, *loader.sampler[-3:]]), 1, 0, 1)
        logits, by_teacher = [], []
        for data, target in [labelled, (added.data, added.target.placeholder)]:
            logits.append(trainer.model(**data)[target["labels"] != -100])
            by_teacher.append(model(**data)[target["labels"] != -100][:, order].detach())
        own = F.cross_entropy(logits[0], labelled.target["labels"][labelled.target["labels"] != -100])
        soft = kl_divergence(Categorical(logits=torch.cat(by_teacher) / 2), Categorical(logits=torch.cat(logits) / 2))
        assert_same_gradients(trainer, [labelled, added], 0.5 * own + 0.5 * 4 * soft.mean())
    assert_resumes_and_cuts(project, config)
