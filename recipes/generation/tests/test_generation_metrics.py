"""Each metric against its library, called in the library's own way."""

import importlib
import json
import sys
from statistics import fmean
from types import SimpleNamespace

import jiwer
import pytest
import sacrebleu
import torch
import transformers
from nltk.translate import gleu_score, meteor_score
from rouge_score.rouge_scorer import RougeScorer
from support import last

from recipes.generation import metrics
from recipes.generation.tests.tiny import tiny, write_pairs
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

CORPORA = importlib.import_module("nltk.corpus")  # the attribute nltk.corpus is a lazy proxy for it
TEXTS = ["The cat sat on the mat .", "a dog, barking at 3 o'clock", "", "big fish swim in an old tank"]
FIRST = ["The cat sat on the mat .", "A dog barks at 3 o'clock!", "Nothing was said", "large fish swim in the tank"]
SECOND = ["There is a cat", "a dog, barking at night", "Silence", "fish swim"]
ONE, TWO = [[text] for text in FIRST], list(map(list, zip(FIRST, SECOND, strict=True)))


def score(metric, texts=TEXTS, references=TWO):
    """With one row that was not generated from."""
    return metric([None, *texts], {"references": [["left out"], *references]})


def test_sacrebleu():
    assert score(metrics.bleu()) == pytest.approx(sacrebleu.corpus_bleu(TEXTS, [FIRST, SECOND]).score)
    assert score(metrics.chrf()) == pytest.approx(sacrebleu.corpus_chrf(TEXTS, [FIRST, SECOND]).score)
    assert score(metrics.bleu(), ["a b c"], [["a b c d e"]]) == sacrebleu.corpus_bleu(["a b c"], [["a b c d e"]]).score
    expected = sacrebleu.corpus_bleu(TEXTS, [FIRST, [None, *SECOND[1:]]], lowercase=True, tokenize="none").score
    assert score(metrics.bleu("none", lowercase=True), references=ONE[:1] + TWO[1:]) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL"])
def test_rouge(name):
    best = [
        max(RougeScorer([name]).score(r, text)[name].fmeasure for r in refs)
        for text, refs in zip(TEXTS, TWO, strict=True)
    ]
    assert score(getattr(metrics, name)()) == pytest.approx(fmean(best))


def test_exact_match_wer_and_gleu():
    assert score(metrics.exact_match()) == 1 / 4
    assert score(metrics.wer(), references=ONE) == pytest.approx(jiwer.wer(FIRST, TEXTS))
    assert score(metrics.wer()) == pytest.approx(jiwer.wer([FIRST[0], SECOND[1], SECOND[2], FIRST[3]], TEXTS))
    expected = gleu_score.corpus_gleu([[r.split() for r in refs] for refs in TWO], [text.split() for text in TEXTS])
    assert score(metrics.google_bleu()) == score(metrics.gleu(has_old_rules=True)) == pytest.approx(expected)


def test_gleu_is_refused_as_ambiguous_except_in_an_older_run(project):
    config = tiny(write_pairs(project.root / "pairs"), "t5")
    assert "google_bleu" in project.refused(config | {"metrics": ["gleu"]})
    checkpoint = last(project.train(config).folder)
    del checkpoint["rules_version"]
    checkpoint["config"]["metrics"] = ["gleu"]
    torch.save(checkpoint, project.root / "old.pth")
    assert "gleu" in project.run("test", "-r", project.root / "old.pth", "--resamples", 0).out


def test_rouge_lsum_takes_sentences_on_one_line_or_on_several():
    text, reference = "Fog held the ferry. The bridge was open.", "The bridge stayed open all day.\nFog held the ferry."
    expected = RougeScorer(["rougeLsum"]).score(reference, text.replace(". ", ".\n"))["rougeLsum"].fmeasure
    for written in (text, text.replace(". ", ".\n")):
        assert score(metrics.rougeLsum(), [written], [[reference]]) == pytest.approx(expected)
    assert expected > score(metrics.rougeL(), [text], [[reference]]) + 0.2


class Thesaurus:
    """A fake WordNet, as the real one is a separate download."""

    def synsets(self, word):
        return [SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "larg")])] if word == "big" else []


@pytest.mark.parametrize("real", [False, True])
def test_meteor(monkeypatch, real):
    if not real:
        monkeypatch.setitem(vars(CORPORA), "wordnet", Thesaurus())
    try:
        CORPORA.wordnet.synsets("word")
    except LookupError:
        pytest.skip("needs WordNet: python -m nltk.downloader wordnet")
    pairs = [([r.split() for r in refs], text.split()) for text, refs in zip(TEXTS, TWO, strict=True)]
    expected = fmean(meteor_score.meteor_score(*pair, wordnet=CORPORA.wordnet) for pair in pairs)
    assert score(metrics.meteor()) == pytest.approx(expected)


def test_bertscore(tmp_path):
    import bert_score

    tokenizer = fit_tokenizer(UntrainedTokenizer("wordpiece", {}), lambda: TEXTS + FIRST + SECOND)
    tokenizer.model_max_length = 32
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path)
    written = [0, 1, 3]
    f1 = bert_score.score([TEXTS[i] for i in written], [TWO[i] for i in written], str(tmp_path), num_layers=1)[2]
    metric = metrics.bertscore(str(tmp_path), layers=1)
    assert score(metric) == pytest.approx(f1.sum().item() / 4)
    assert score(metric, [""], [["a cat"]]) == 0


@pytest.mark.parametrize(
    "text", ["오늘 날씨가 정말 좋네요 산책 갑시다", "좋은 아침", "今天天气很好我们去散步吧", "きょうはいいてんきですね"]
)
def test_identical_sentences_in_other_scripts_score_in_full(text):
    for metric, full in [(metrics.bleu, 100), (metrics.rouge1, 1), (metrics.rouge2, 1), (metrics.rougeL, 1)]:
        assert score(metric(), [text], [[text]]) == pytest.approx(full)
        assert 0 < score(metric(), [f"{text} 또"], [[text]]) < full


def test_chinese_uses_sacrebleus_tokenizer_for_it():
    text, reference = "今天天气很好，我们去散步吧。", "今天天气不错，我们去散步。"
    expected = sacrebleu.corpus_bleu([text], [[reference]], tokenize="zh").score
    assert score(metrics.bleu(), [text], [[reference]]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["exact_match", "bleu", "chrf", "rouge1", "rouge2", "rougeL", "rougeLsum", "google_bleu", "wer"]
)
def test_empty_generations(name):
    assert score(getattr(metrics, name)(), [""] * 4) == (1 if name == "wer" else 0)


def test_what_is_missing_is_reported_before_training(project, monkeypatch):
    config = tiny(write_pairs(project.root / "pairs"), "t5")
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert 'pip install ".[metrics]"' in project.refused(config | {"test_metrics": ["bleu"]})
    monkeypatch.setitem(vars(CORPORA), "wordnet", SimpleNamespace(synsets={}.__getitem__))
    assert "nltk.downloader wordnet" in project.refused(config | {"metrics": ["meteor"]})
    assert not list(project.saved.glob("*/*"))


def test_copying_the_input_is_a_baseline_of_the_text_metrics(project):
    rows = [{"text": "the old cat", "target": ["a cat", "the old cat"]}, {"text": "my dog", "target": ["a dog", "pup"]}]
    (file := project.root / "edits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = tiny(write_pairs(project.root / "data"), "gpt2", metrics=["perplexity", "exact_match", "chrf"])
    project.run("test", config | {"test_metrics": []}, "--data", file, "-o", project.root / "out", "--resamples", 0)
    chrf = sacrebleu.corpus_chrf(["the old cat", "my dog"], [["a cat", "a dog"], ["the old cat", "pup"]]).score
    expected = {"copying the input": {"exact_match": 0.5, "chrf": pytest.approx(chrf)}}
    assert json.loads((project.root / "out/baselines.json").read_text()) == expected
