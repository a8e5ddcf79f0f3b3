"""What the three models share: the probability of an action, and from it the training terms and the likelihood.

An action is a gap, a word for it, and a split, which says what the gaps on either side of that word are owed.
"""

import dataclasses
import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from base import BaseModel
from recipes.infilling.canvas import CanvasBatch
from recipes.infilling.decoding import Fillings, fill_canvases
from recipes.infilling.encoder import InfillingArchitecture, InfillingEncoder
from utils.pretrained import Tokenizer
from utils.tensors import host_copy, to_device
from utils.types import JsonObject
from utils.validation import Signature

TERMS = ("location", "word", "blank")  # the log-probabilities of an action's gap, word and split


class InfillingModel(BaseModel):
    """Use BLM, LBLM or InsT. `max_length` and `non_words`, the ids of probability zero, come from the loader."""

    has_plain_linear_layers = True  # which options/fast_paths may replace
    stops = False  # whether a sentence ends with an action of its own
    reads_lengths = False  # whether a blank tells how many words it hides
    marks: nn.Embedding  # for what a canvas holds besides words. Their ids follow the tokenizer's.
    never: Tensor  # added to the word logits: -inf at `non_words`, and 0 elsewhere

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: PositiveInt,
        non_words: list[int],
        name: str | None = None,
        architecture: JsonObject | None = None,
        n_mc: NonNegativeInt = 1,
        mc_tokens: PositiveInt = 4096,
        decoding: Literal["greedy", "sample"] = "greedy",
        write_unknown: bool = True,
        show_steps: bool = False,
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.vocab_size = len(tokenizer)
        self.max_length = max_length
        self.n_mc = n_mc  # random orders per sentence in `log_likelihood`
        self.mc_tokens = mc_tokens  # tokens per forward pass there
        self.decoding = decoding
        self.write_unknown = write_unknown
        self.show_steps = show_steps
        self.source = name  # an exported model, whose weights a subclass loads once it has made its own layers
        self.starts_trained = bool(name)
        self.size = self._make_architecture(name, architecture or {})

        width = self.size.width
        self.embedding = nn.Embedding(self.vocab_size, width)
        self.encoder = InfillingEncoder(self.size)
        self.location = nn.Linear(width, 1, bias=False)
        self.word = nn.Linear(width, self.vocab_size)
        if self.size.tie_embeddings:
            self.word.weight = self.embedding.weight
        self.register_buffer("never", torch.zeros(self.vocab_size), persistent=False)
        self.never[non_words] = -math.inf

    def _make_architecture(self, name: str | None, fields: JsonObject) -> InfillingArchitecture:
        """The config's `fields`, over those of the exported model if there is one."""
        if name:
            exported = self.exported_arguments(name)["architecture"]
            fields = exported | fields
        checked = Signature(InfillingArchitecture).check(fields, "model.args.architecture")
        return InfillingArchitecture(**checked)

    def describe(self) -> JsonObject:
        return {"name": None, "architecture": dataclasses.asdict(self.size)}

    # What a subclass defines.

    def gap_states(self, canvas: CanvasBatch) -> Tensor:
        """[batch, gaps, width]."""
        raise NotImplementedError

    def gap_log_probs(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        """[batch, gaps]."""
        raise NotImplementedError

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        """[rows, splits], given the state of each row's gap, the word put there and what the gap was owed."""
        raise NotImplementedError

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        """The split of a word with that many words missing on either side of it."""
        raise NotImplementedError

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        """What each split leaves on the left and on the right. Each broadcasts to [rows, splits]."""
        raise NotImplementedError

    def starting_gaps(self, canvas: CanvasBatch, between_words: Tensor) -> Tensor:
        """The gaps that filling starts from. `between_words` is false inside a word of several tokens."""
        if self.reads_lengths:
            return canvas.gaps
        return canvas.gaps.clamp(max=1)

    def next_gap_scores(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        """`gap_log_probs` when filling. A column beyond the gaps stands for stopping."""
        return self.gap_log_probs(states, canvas)

    # The probability of an action.

    def encode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """[batch, length] ids of words and marks -> [batch, length, width]."""
        # Every id is looked up in both tables, clamped to fit, and the right one is kept.
        words = self.embedding(ids.clamp(max=self.vocab_size - 1))
        marks = self.marks((ids - self.vocab_size).clamp(min=0))
        is_word = ids[..., None] < self.vocab_size
        return self.encoder(torch.where(is_word, words, marks), lengths)

    def word_logits(self, states: Tensor, in_last_gap: Tensor) -> Tensor:
        """[rows, width] and [rows] -> [rows, vocabulary], with one more column for a stop token."""
        if self.size.tie_embeddings:  # embeddings start with variance 1, too large for an output layer
            states = states * self.size.width**-0.5
        return self.word(states).float() + self.never

    def action_log_probs(self, tokens: Tensor, known: Tensor, missing: Tensor, wanted: Tensor) -> Tensor:
        """[batch, 3]: each of TERMS, summed over the actions that write the `wanted` ones of the missing tokens."""
        # All that depends on the tokens alone is found on the host. On a GPU, each size would have to be waited for.
        tokens, known, missing, wanted = map(host_copy, (tokens, known, missing, wanted))
        canvas = CanvasBatch.from_sentences(tokens, known, missing)

        # One entry for each action.
        row, position = wanted.nonzero(as_tuple=True)
        word = tokens[row, position]
        gap = known.cumsum(1)[row, position]

        # Projecting onto the vocabulary is the costly part, so it is done once for each gap in use.
        flat_gap = row * canvas.gaps.shape[1] + gap
        used_gaps, index_in_used = flat_gap.unique(return_inverse=True)
        is_last_gap = canvas.gap_numbers == canvas.counts[:, None]
        in_last_gap = is_last_gap.flatten()[used_gaps]

        # The true split: how many of the gap's other missing tokens lie on either side of the word.
        owed = canvas.gaps[row, gap]
        missing_through_gap = canvas.gaps.cumsum(1)[row, gap]
        missing_through_word = missing.cumsum(1)[row, position]
        right = missing_through_gap - missing_through_word
        left = owed - 1 - right
        split = self.split_of(left, right)

        device = self.never.device
        canvas = canvas.to(device)
        row, gap, word, owed, split = to_device((row, gap, word, owed, split), device)
        used_gaps, index_in_used, in_last_gap = to_device((used_gaps, index_in_used, in_last_gap), device)

        states = self.gap_states(canvas)
        location_term = self.gap_log_probs(states, canvas)[row, gap]
        states = states.flatten(0, 1).index_select(0, used_gaps)
        word_term = self.word_logits(states, in_last_gap).log_softmax(1)[index_in_used, word]
        split_log_probs = self.split_log_probs(states.index_select(0, index_in_used), word, owed)
        blank_term = split_log_probs.gather(1, split[:, None])[:, 0]

        terms = torch.stack([location_term, word_term, blank_term], dim=1)
        sums = terms.new_zeros(len(tokens), len(TERMS))
        return sums.index_add(0, row, terms)

    # Training and the likelihood.

    def _count_steps(self, lengths: Tensor) -> Tensor:
        """The actions that it takes to write each sentence."""
        if self.stops:
            return lengths + 1
        return lengths

    def _with_stop(self, values: Tensor, lengths: Tensor, stop: Tensor | int) -> Tensor:
        """One column wider, with `stop` after each sentence: stopping is scored as one more word, written last."""
        values = F.pad(values, (0, 1))
        positions = torch.arange(values.shape[1], device=values.device)
        return torch.where(positions < lengths[:, None], values, stop)

    def forward(
        self, tokens: Tensor, lengths: Tensor, order: Tensor, progress: Tensor, **_: Tensor
    ) -> dict[str, Tensor]:
        """For each of TERMS, [batch]: an unbiased estimate, from one step, of its sum over a random order.

        `order` [batch, length] gives the step at which each token is written. `progress` [batch], from 0 up to 1,
        picks the step. Any missing word is as likely as any other to come next, so all of them are scored.
        """
        tokens, lengths, order, progress = map(host_copy, (tokens, lengths, order, progress))
        positions = torch.arange(tokens.shape[1] + 1)
        tokens = self._with_stop(tokens, lengths, self.vocab_size)
        order = self._with_stop(order, lengths, positions)
        steps = self._count_steps(lengths)[:, None]
        step = (progress[:, None] * steps).long()

        known = order < step
        missing = (step <= order) & (order < steps)
        is_word = order < lengths[:, None]
        wanted = (missing & is_word) | (order == step)  # the stop only when nothing else is left

        # The mean over the wanted actions, times the number of steps that this one stands for.
        sums = self.action_log_probs(tokens, known, missing, wanted)
        steps, actions = to_device((steps, wanted.sum(1, keepdim=True)), sums.device)
        terms = sums * steps / actions
        return dict(zip(TERMS, terms.unbind(1), strict=True))

    def order_log_probs(self, tokens: Tensor, lengths: Tensor, orders: Tensor) -> Tensor:
        """[batch, orders]: the log-probability of writing each sentence in each of `orders` [batch, orders, length]."""
        batch, n_orders, width = orders.shape
        device = tokens.device
        tokens, lengths, orders = map(host_copy, (tokens, lengths, orders))
        positions = torch.arange(width + 1)
        tokens = self._with_stop(tokens, lengths, self.vocab_size)

        # From here on, `lengths`, `orders` and `steps` have an entry for each order of each sentence.
        lengths = lengths.repeat_interleave(n_orders)
        orders = self._with_stop(orders.flatten(0, 1), lengths, positions)
        steps = self._count_steps(lengths)

        # Every step of every order is a row. Sorted by step, rows of a similar size go through together.
        rows = (positions[:, None] < steps).nonzero()
        rows_per_pass = max(self.mc_tokens // width, 1)
        totals = torch.zeros(batch * n_orders, device=device)
        for chunk in rows.split(rows_per_pass):
            step = chunk[:, :1]
            order_index = chunk[:, 1]
            order = orders[order_index]
            sentences = tokens[order_index // n_orders]

            known = order < step
            missing = (step <= order) & (order < steps[order_index, None])
            terms = self.action_log_probs(sentences, known, missing, wanted=order == step)
            totals.index_add_(0, to_device(order_index, device), terms.sum(1))
        return totals.view(batch, n_orders)

    def log_likelihood(self, data: dict[str, Tensor]) -> Tensor:
        """[batch]: log p(x), as n! times the mean over `n_mc` random orders. With `n_mc` 0, the training bound."""
        lengths = data["lengths"]
        log_orders = (lengths.float() + 1).lgamma()  # log n!
        if not self.n_mc:
            terms = self(**data)
            return log_orders + sum(terms.values())
        log_probs = self.order_log_probs(data["tokens"], lengths, self._draw_orders(data))
        return log_orders + log_probs.logsumexp(1) - math.log(self.n_mc)

    def _draw_orders(self, data: dict[str, Tensor]) -> Tensor:
        """[batch, n_mc, length]. Each sentence has its own seed, so its orders do not depend on the batch."""
        tokens = data["tokens"]
        seeds = data["seed"].tolist()
        batch, width = tokens.shape
        orders = np.zeros((batch, self.n_mc, width), dtype=np.int64)
        for row, length in enumerate(data["lengths"].tolist()):
            rng = np.random.default_rng(seeds[row])
            sort_keys = rng.random((self.n_mc, length))
            orders[row, :, :length] = sort_keys.argsort(1)
        return torch.from_numpy(orders)

    def predict(self, data: dict[str, Tensor]) -> Fillings:
        """For each row, the text in each gap between its given tokens: at the "start", the "end" and the "steps"."""
        return fill_canvases(self, data)
