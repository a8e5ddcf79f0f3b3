"""What the three models share: the probability of an action, and from it the training terms and the likelihood.

An action is a gap, a word for it, and a split, which says what the gaps on either side of that word are owed.
"""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base import BaseModel
from model.infilling.canvas import CanvasBatch
from model.infilling.decoding import fill_canvases
from model.infilling.encoder import InfillingArchitecture, InfillingEncoder
from utils.config.arguments import Count, Positive, Signature
from utils.pretrained import Tokenizer

TERMS = ("location", "word", "blank")


class InfillingModel(BaseModel):
    """Use BLM, LBLM or InsT. `max_length` and `non_words`, the ids of probability zero, come from the loader."""

    stops = False  # whether a sentence ends with an action of its own
    reads_lengths = False  # whether a blank tells how many words it hides
    marks: nn.Embedding  # for what a canvas holds besides words. Their ids follow the tokenizer's.

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: Positive,
        non_words: list[int],
        name: str | None = None,
        architecture: dict[str, Any] | None = None,
        n_mc: Count = 1,
        mc_tokens: Positive = 4096,
        decoding: Literal["greedy", "sample"] = "greedy",
        write_unknown: bool = True,
        show_steps: bool = False,
    ) -> None:
        super().__init__()
        self.tokenizer, self.vocab_size, self.max_length = tokenizer, len(tokenizer), max_length
        self.n_mc, self.mc_tokens = n_mc, mc_tokens
        self.decoding, self.write_unknown, self.show_steps = decoding, write_unknown, show_steps
        self.source = name  # an exported model, whose weights a subclass loads once it has made its own layers
        if name:
            architecture = self.exported_arguments(name)["architecture"] | (architecture or {})
        fields = Signature.of(InfillingArchitecture).check(architecture or {}, "model.args.architecture")
        self.size = size = InfillingArchitecture(**fields)

        self.embedding = nn.Embedding(self.vocab_size, size.width)
        self.encoder = InfillingEncoder(size)
        self.location = nn.Linear(size.width, 1, bias=False)
        self.word = nn.Linear(size.width, self.vocab_size)
        if size.tie_embeddings:
            self.word.weight = self.embedding.weight
        self.never: Tensor
        self.register_buffer("never", torch.zeros(self.vocab_size), persistent=False)
        self.never[non_words] = -math.inf

    def describe(self) -> dict[str, Any]:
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
        return canvas.gaps if self.reads_lengths else canvas.gaps.clamp(max=1)

    def next_gap_scores(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        """`gap_log_probs` when filling. A column beyond the gaps stands for stopping."""
        return self.gap_log_probs(states, canvas)

    # What they share.

    def encode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        words = self.embedding(ids.clamp(max=self.vocab_size - 1))
        marks = self.marks((ids - self.vocab_size).clamp(min=0))
        return self.encoder(torch.where(ids[..., None] < self.vocab_size, words, marks), lengths)

    def word_logits(self, states: Tensor, in_last_gap: Tensor) -> Tensor:
        """[rows, width] and [rows] -> [rows, vocabulary], with one more column for a stop token."""
        return self.word(states * self.size.width**-0.5 if self.size.tie_embeddings else states).float() + self.never

    def action_log_probs(self, tokens: Tensor, known: Tensor, missing: Tensor, wanted: Tensor) -> Tensor:
        """[batch, 3]: each of TERMS, summed over the actions that write the `wanted` ones of the missing tokens."""
        canvas = CanvasBatch.from_sentences(tokens, known, missing)
        states = self.gap_states(canvas)
        row, place = wanted.nonzero(as_tuple=True)
        word, gap = tokens[row, place], known.cumsum(1)[row, place]
        location_term = self.gap_log_probs(states, canvas)[row, gap]

        # Projecting onto the vocabulary is the costly part, so it is done once for each gap in use.
        used, which = (row * states.shape[1] + gap).unique(return_inverse=True)
        states = states.flatten(0, 1).index_select(0, used)
        in_last_gap = (canvas.gap_numbers == canvas.counts[:, None]).flatten()[used]
        word_term = self.word_logits(states, in_last_gap).log_softmax(1)[which, word]

        owed = canvas.gaps[row, gap]
        right = canvas.gaps.cumsum(1)[row, gap] - missing.cumsum(1)[row, place]
        splits = self.split_log_probs(states.index_select(0, which), word, owed)
        blank_term = splits.gather(1, self.split_of(owed - 1 - right, right)[:, None])[:, 0]

        terms = torch.stack([location_term, word_term, blank_term], dim=1)
        return terms.new_zeros(len(tokens), len(TERMS)).index_add(0, row, terms)

    def _with_stop(self, values: Tensor, lengths: Tensor, stop: Tensor | int) -> Tensor:
        """One column wider, with `stop` after each sentence: stopping is scored as one more word, written last."""
        places = torch.arange(values.shape[1] + 1, device=values.device)
        return torch.where(places < lengths[:, None], F.pad(values, (0, 1)), stop)

    def forward(self, tokens: Tensor, lengths: Tensor, order: Tensor, progress: Tensor, **_: Any) -> dict[str, Tensor]:
        """For each of TERMS, [batch]: an unbiased estimate, from one step, of its sum over a random order.

        `order` [batch, length] gives the step at which each token is written. `progress` [batch], from 0 up to 1,
        picks the step. Any missing word is as likely as any other to come next, so all of them are scored.
        """
        places = torch.arange(tokens.shape[1] + 1, device=tokens.device)
        tokens, order = self._with_stop(tokens, lengths, self.vocab_size), self._with_stop(order, lengths, places)
        steps = lengths[:, None] + self.stops
        step = (progress[:, None] * steps).long()
        missing = (step <= order) & (order < steps)
        wanted = (missing & (order < lengths[:, None])) | (order == step)  # the stop only when nothing else is left
        terms = self.action_log_probs(tokens, order < step, missing, wanted) * steps / wanted.sum(1, keepdim=True)
        return dict(zip(TERMS, terms.unbind(1), strict=True))

    def order_log_probs(self, tokens: Tensor, lengths: Tensor, orders: Tensor) -> Tensor:
        """[batch, orders]: the log-probability of writing each sentence in each of `orders` [batch, orders, length]."""
        batch, count, width = orders.shape
        places = torch.arange(width + 1, device=tokens.device)
        tokens, lengths = self._with_stop(tokens, lengths, self.vocab_size), lengths.repeat_interleave(count)
        orders, steps = self._with_stop(orders.flatten(0, 1), lengths, places), lengths + self.stops
        # Every step of every order is a row. Sorted by step, rows of a similar size go through together.
        rows = (places[:, None] < steps).nonzero()
        totals = torch.zeros(batch * count, device=tokens.device)
        for part in rows.split(max(self.mc_tokens // width, 1)):
            step, which = part[:, :1], part[:, 1]
            order = orders[which]
            missing = (step <= order) & (order < steps[which, None])
            terms = self.action_log_probs(tokens[which // count], order < step, missing, order == step)
            totals.index_add_(0, which, terms.sum(1))
        return totals.view(batch, count)

    def log_likelihood(self, data: dict[str, Tensor]) -> Tensor:
        """[batch]: log p(x), as n! times the mean over `n_mc` random orders. With `n_mc` 0, the training bound."""
        tokens, lengths = data["tokens"], data["lengths"]
        log_orders = (lengths.float() + 1).lgamma()
        if not self.n_mc:
            return log_orders + sum(self(**data).values())
        orders = np.zeros((len(tokens), self.n_mc, tokens.shape[1]), dtype=np.int64)
        for row, length, seed in zip(orders, lengths.tolist(), data["seed"].tolist(), strict=True):
            row[:, :length] = np.random.default_rng(seed).random((self.n_mc, length)).argsort(1)
        log_probs = self.order_log_probs(tokens, lengths, torch.from_numpy(orders).to(tokens.device))
        return log_orders + log_probs.logsumexp(1) - math.log(self.n_mc)

    def predict(self, data: dict[str, Tensor]) -> list[dict[str, Any]]:
        """For each row, the text in each gap between its given tokens: at the "start", the "end" and the "steps"."""
        return fill_canvases(self, data)
