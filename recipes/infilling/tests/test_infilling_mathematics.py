"""The infilling models against an enumeration of everything they can write from a vocabulary of four words.

The enumeration follows the paper's definitions, one unpadded canvas at a time. Of the code under test it uses only
the layers. A canvas is a tuple in which a word is its id and a blank is minus its length (always -1 for BLM).
"""

import functools
import itertools
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

from recipes.infilling import decoding, models
from recipes.infilling.loader import InfillingLoader
from recipes.infilling.scores import InfillingLoss, InfillingPerplexity
from recipes.infilling.tests.tiny import KINDS
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

NAMES = {1: "[UNK]", 3: "[SEP]", 5: "a", 6: "b"}  # not 0, 2 and 4: [PAD], [CLS] and [MASK]
SENTENCES = [(5,), (6, 1), (5, 5, 5), (3, 5, 6), (5, 6, 6, 1), (6, 5, 1, 5, 3)]
MAX_LENGTH = 6
STOP = "stop"

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def tokenizer():
    return fit_tokenizer(UntrainedTokenizer("word", {"min_frequency": 1}), lambda: ["a b"])


def make_loader():
    return InfillingLoader(tokenizer(), max_length=MAX_LENGTH, training=False, batch_size=1, seed=0)


def make_model(kind, seed=0, **options):
    """Random, with sharper choices than a new model's, so that a wrong one shows. Odd seeds vary the architecture."""
    torch.manual_seed(seed)
    size = {"width": 8, "inner_width": 12, "heads": 2, "layers": 2}
    if seed % 2:
        size |= {"key_size": 3, "value_size": 5, "tie_embeddings": False, "distance_bias": True}
    model = getattr(models, kind)(tokenizer=tokenizer(), architecture=size, **make_loader().describe(), **options)
    for name, parameter in model.named_parameters():
        if name.startswith(("location", "split")):
            parameter.data *= 2.5
    return model.eval()


def text_of(sentence):
    return " ".join(NAMES[word] for word in sentence)


def batch_of(texts):
    return make_loader().for_inputs(texts).load(np.arange(len(texts)), 0)


def fill(model, texts):
    loader = make_loader().for_inputs(texts)
    batch = loader.load(np.arange(len(texts)), 0)
    return [row["prediction"] for row in loader.readable(model.predict(batch.data), batch)]


class Enumeration:
    def __init__(self, model):
        self.model, self.kind = model, type(model).__name__
        self.actions = functools.cache(self._actions)

    def word_probabilities(self, state, may_stop=False):
        model = self.model
        scale = 8**-0.5 if model.word.weight is model.embedding.weight else 1
        logits = {word: model.word.weight[word] @ state * scale + model.word.bias[word] for word in NAMES}
        logits |= {STOP: model.stop(state)[0]} if may_stop else {}
        return dict(zip(logits, torch.stack([*logits.values()]).double().softmax(0).tolist(), strict=True))

    def _actions(self, canvas):
        """{(place, word, split): (the next canvas, the probabilities of those three choices)}."""
        model, found = self.model, {}
        rows = [model.embedding.weight[item] if item > 0 else model.marks.weight[-item - 1] for item in canvas]
        if self.kind == "InsT":
            rows = [model.marks.weight[0], *rows, model.marks.weight[1]]
        states = model.encoder(torch.stack(rows)[None], torch.tensor([len(rows)]))[0]
        if self.kind == "InsT":
            places = {gap: model.neighbours(states[gap : gap + 2].flatten()) for gap in range(len(canvas) + 1)}
        else:
            places = {place: states[place] for place, item in enumerate(canvas) if item < 0}
        probs = torch.cat([model.location(state) for state in places.values()]).double().softmax(0).tolist()
        for (place, state), p_place in zip(places.items(), probs, strict=True):
            for word, p_word in self.word_probabilities(state, place == len(canvas)).items():
                if self.kind == "InsT":
                    found[place, word, None] = (*canvas[:place], word, *canvas[place:]), (p_place, p_word, 1.0)
                    continue
                size = -canvas[place]
                splits = [(left, size - 1 - left) for left in range(size)]
                splits = splits if self.kind == "LBLM" else [(0, 0), (0, 1), (1, 0), (1, 1)]
                logits = model.split(torch.cat([state, model.embedding.weight[word]]))[: len(splits)]
                for (left, right), p_split in zip(splits, logits.double().softmax(0).tolist(), strict=True):
                    after = (*canvas[:place], *filter(None, (-left, word, -right)), *canvas[place + 1 :])
                    found[place, word, (left, right)] = after, (p_place, p_word, p_split)
        return found

    def start(self, length):
        return {"BLM": (-1,), "LBLM": (-length,), "InsT": ()}[self.kind]

    def distribution(self, length, start=None):
        """{sentence: probability}, by taking every action that leads to at most `length` words."""
        done, frontier = defaultdict(float), {start or self.start(length): 1.0}
        while frontier:
            following = defaultdict(float)
            for canvas, probability in frontier.items():
                for after, probs in self.actions(canvas).values():
                    finished = STOP in after if self.kind == "InsT" else min(after) > 0
                    after = tuple(item for item in after if item != STOP)
                    if len(after) <= length:
                        (done if finished else following)[after] += probability * math.prod(probs)
            frontier = following
        return done

    def canvas_of(self, sentence, written):
        canvas = []
        for known, run in itertools.groupby(range(len(sentence)), written.__contains__):
            run = [sentence[place] for place in run]
            canvas += run if known else {"BLM": [-1], "LBLM": [-len(run)], "InsT": []}[self.kind]
        return tuple(canvas)

    def order_terms(self, sentence, order):
        """The log-probabilities of the locations, words and splits that write `sentence` in `order`."""
        total = np.zeros(3)
        for step, position in enumerate(order):
            before, after = (self.canvas_of(sentence, order[:count]) for count in (step, step + 1))
            place = len(self.canvas_of(sentence[:position], order[: step + 1]))
            place -= place > 0 and after[place - 1] < 0  # the blank on its left is new
            (probs,) = [p for key, (to, p) in self.actions(before).items() if key[0] == place and to == after]
            total += np.log(probs)
        if self.kind == "InsT":
            total += np.log(self.actions(sentence)[len(sentence), STOP, None][1])
        return total

    def all_orders(self, sentence):
        return np.array([self.order_terms(sentence, order) for order in itertools.permutations(range(len(sentence)))])

    def probability(self, sentence):
        return np.exp(self.all_orders(sentence).sum(1)).sum()

    def bound(self, sentence):
        return -math.log(math.factorial(len(sentence))) - self.all_orders(sentence).sum(1).mean()

    def greedy_insertion(self, canvas):
        """InsT: the likeliest gap to write in, blanks first, unless stopping is likelier."""
        words = tuple(item for item in canvas if item > 0)
        empty = {sum(item > 0 for item in canvas[:place]) for place, item in enumerate(canvas) if item < 0}
        opened = set(empty)
        while True:
            probs = defaultdict(dict)
            for (gap, word, _), (_, p) in self.actions(words).items():
                probs[STOP if word == STOP else gap][word] = math.prod(p)
            choices = empty or {STOP, *(opened if len(words) < MAX_LENGTH else ())}
            gap = max(choices, key=lambda choice: sum(probs[choice].values()))
            if gap == STOP:
                return words
            words = (*words[:gap], max(probs[gap], key=probs[gap].get), *words[gap:])
            empty = {other + (other > gap) for other in empty - {gap}}
            opened = {other + (other > gap) for other in opened} | {gap + 1}

    def greedy(self, canvas):
        if self.kind == "InsT":
            return self.greedy_insertion(canvas)
        while min(canvas) < 0:
            actions = self.actions(canvas)
            place = max(actions, key=lambda key: actions[key][1][0])[0]
            limit = max(MAX_LENGTH, len(canvas)) if self.kind == "BLM" else math.inf
            allowed = [value for key, value in actions.items() if key[0] == place and len(value[0]) <= limit]
            canvas = max(allowed, key=lambda value: value[1][1] * value[1][2])[0]
        return canvas


def sum_over_orders(model, sentences):
    """What the model makes of sentences of one length, given every order."""
    tokens = torch.tensor(sentences)
    orders = torch.tensor(list(itertools.permutations(range(tokens.shape[1])))).expand(len(tokens), -1, -1)
    return model.order_log_probs(tokens, torch.full((len(tokens),), tokens.shape[1]), orders).double().exp().sum(1)


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_lblm_sums_to_one_over_the_sentences_of_a_length(length):
    sentences = list(itertools.product(NAMES, repeat=length))
    assert sum_over_orders(make_model("LBLM", length), sentences).sum() == pytest.approx(1, abs=1e-5)


@every_kind
@pytest.mark.parametrize("seed", [0, 1])
def test_the_sum_over_orders_is_the_probability_of_writing_the_sentence(kind, seed):
    model = make_model(kind, seed)
    enumeration, sentences = Enumeration(model), list(itertools.product(NAMES, repeat=3))
    exact = [enumeration.distribution(3)[sentence] for sentence in sentences]
    assert [enumeration.probability(sentence) for sentence in sentences] == pytest.approx(exact, rel=1e-9)
    assert sum_over_orders(model, sentences).tolist() == pytest.approx(exact, rel=1e-4)


@every_kind
def test_special_tokens_have_probability_zero(kind):
    found = sum_over_orders(make_model(kind), [(word,) for word in range(7)])
    assert found.nonzero()[:, 0].tolist() == list(NAMES)


@every_kind
def test_the_estimate_converges_to_the_sum_over_orders(kind):
    model, (data, target) = make_model(kind, n_mc=2000), batch_of([*map(text_of, SENTENCES)])
    enumeration, estimates = Enumeration(model), model.log_likelihood(data)
    for sentence, estimate in zip(SENTENCES, estimates.exp().tolist(), strict=True):
        draws = np.exp(enumeration.all_orders(sentence).sum(1)) * math.factorial(len(sentence))
        assert estimate == pytest.approx(draws.mean(), abs=4 * draws.std() / 2000**0.5 + 1e-5 * draws.mean())
    exact = math.exp(-sum(math.log(enumeration.probability(s)) for s in SENTENCES) / sum(map(len, SENTENCES)))
    metric = InfillingPerplexity()
    assert metric.score(np.array(metric.statistics(estimates, target))) == pytest.approx(exact, rel=0.02)


@every_kind
def test_the_estimate_depends_on_its_seed_and_not_on_the_batch(kind):
    loader = make_loader().for_inputs([*map(text_of, SENTENCES)])
    data = loader.load(np.arange(6), 0).data
    together = make_model(kind, n_mc=3).log_likelihood(data)
    model = make_model(kind, n_mc=3, mc_tokens=1)
    alone = torch.cat([model.log_likelihood(loader.load(np.array([row]), 0).data) for row in range(6)])
    torch.testing.assert_close(alone, together)
    assert not torch.allclose(model.log_likelihood(data | {"seed": data["seed"] // 2}), together)


@every_kind
@pytest.mark.parametrize("seed", [0, 1])
def test_the_loss_over_every_draw_is_the_bound(kind, seed):
    model, loss = make_model(kind, seed), InfillingLoss()
    enumeration = Enumeration(model)
    for sentence in SENTENCES:
        n, steps = len(sentence), len(sentence) + (kind == "InsT")
        orders, progress = zip(*itertools.product(itertools.permutations(range(n)), range(steps)), strict=True)
        data, target = batch_of([text_of(sentence)] * len(orders))
        data |= {"order": torch.tensor(orders), "progress": (torch.tensor(progress) + 0.5) / steps}
        parts = {name: float(total / loss.count(target)[name]) for name, total in loss(model(**data), target).items()}
        exact = -enumeration.all_orders(sentence).mean(0) / n
        assert [parts["location"], parts["word"], parts["blank"]] == pytest.approx(exact, abs=1e-4)
        assert sum(parts.values()) == pytest.approx(enumeration.bound(sentence) / n, abs=1e-4)
        assert sum(parts.values()) * n > -math.log(enumeration.probability(sentence)) - 1e-4


@every_kind
def test_the_loaders_draws_give_the_bound_on_average(kind):
    """In one padded batch of mixed lengths. With n_mc 0, the likelihood is that same bound."""
    model, (data, target) = make_model(kind, n_mc=0), batch_of([*map(text_of, SENTENCES)] * 800)
    draws, enumeration = -model.log_likelihood(data).view(800, -1), Enumeration(model)
    assert float(sum(InfillingLoss()(model(**data), target).values())) == pytest.approx(float(draws.sum()), rel=1e-5)
    for sentence, column in zip(SENTENCES, draws.T.double().numpy(), strict=True):
        assert column.mean() == pytest.approx(enumeration.bound(sentence), abs=4 * column.std() / 800**0.5 + 1e-4)


def assert_frequencies(samples, exact):
    """Pearson's test, with whatever is rare or longer than the enumeration in one class."""
    from scipy.stats import chi2

    counts, total = Counter(samples), len(samples)
    cells = [(counts[text_of(sentence)], total * p) for sentence, p in exact.items() if total * p >= 10]
    assert len(cells) >= 8
    cells.append((total - sum(seen for seen, _ in cells), total - sum(due for _, due in cells)))
    assert sum((seen - due) ** 2 / max(due, 1) for seen, due in cells) < chi2.isf(1e-4, len(cells) - 1)


@pytest.mark.parametrize("count", [2000, pytest.param(60_000, marks=pytest.mark.exhaustive)])
@every_kind
def test_sampled_frequencies_match(kind, count):
    """The length limit changes nothing for a sentence two words short of it."""
    model = make_model(kind, decoding="sample", **({"insert_anywhere": True} if kind == "InsT" else {}))
    text = {"BLM": "___", "LBLM": "<blank_3>", "InsT": ""}[kind]
    assert_frequencies(fill(model, [text] * count), Enumeration(model).distribution(3))


def test_samples_for_a_template_match():
    model = make_model("LBLM", 1, decoding="sample")
    exact = Enumeration(model).distribution(5, start=(-2, 5, -1, 6))
    assert_frequencies(fill(model, ["<blank_2> a <blank_1> b"] * 1500), exact)


def test_inst_samples_for_one_blank_are_its_sentences_that_are_not_empty():
    model = make_model("InsT", decoding="sample")
    exact = Enumeration(model).distribution(3)
    empty = exact.pop(())
    assert_frequencies(fill(model, ["___"] * 2000), {sentence: p / (1 - empty) for sentence, p in exact.items()})


def random_canvases(kind, count):
    rng, canvases = random.Random(0), []
    for _ in range(count):
        items = [rng.choice([0, *NAMES]) for _ in range(rng.randint(0, 6))]
        items.insert(rng.randint(0, len(items)), 0)
        runs = [run if known else [0] for known, run in ((k, list(r)) for k, r in itertools.groupby(items, bool))]
        canvases.append(tuple(item or -rng.randint(1, 4 if kind == "LBLM" else 1) for run in runs for item in run))
    blank = "<blank_{}>" if kind == "LBLM" else "___"
    return canvases, [" ".join(NAMES.get(item) or blank.format(-item) for item in canvas) for canvas in canvases]


@every_kind
def test_greedy_takes_the_best_gap_and_then_the_best_word_and_split_jointly(kind, monkeypatch):
    monkeypatch.setattr(decoding, "CANDIDATES_AT_ONCE", 7)
    canvases, texts = random_canvases(kind, 20)
    for seed in range(3):
        model = make_model(kind, seed)
        enumeration = Enumeration(model)
        assert fill(model, texts) == [text_of(enumeration.greedy(canvas)) for canvas in canvases]


@pytest.mark.parametrize("method", ["greedy", "sample"])
@pytest.mark.parametrize(("kind", "options"), [*((kind, {}) for kind in KINDS), ("InsT", {"insert_anywhere": True})])
def test_batched_filling_equals_one_at_a_time(kind, options, method):
    model = make_model(kind, 1, decoding=method, show_steps=True, **options)
    loader = make_loader().for_inputs(random_canvases(kind, 30)[1])
    alone = [model.predict(loader.load(np.array([row]), 0).data)[0] for row in range(30)]
    assert model.predict(loader.load(np.arange(30), 0).data) == alone
    assert len({len(row["steps"]) for row in alone}) > 2  # so rows left the batch at different times
