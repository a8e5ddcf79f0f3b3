"""Turning an input and a target into token ids, each within its own limit."""

import bisect

from options.tokens.special import end_token_id
from utils.errors import ConfigError
from utils.pretrained import Tokenizer, frame_of
from utils.text.long_texts import cut_text

_ANSWER = "ANSWER"  # a placeholder for an answer that is not known


class PromptFormat:
    """Lays out a prompt and its target for the kind of model. In a BERT tokenizer's special tokens:

    encoder-decoder   [CLS] task_prompt input [SEP]              ->  [CLS] target [SEP], as for text_target
    decoder-only      [CLS] input task_prompt                    ->  target [SEP]
    chat              the template around (input task_prompt)    ->  the rest of the template, to its end of turn
    """

    def __init__(
        self, tokenizer: Tokenizer, encoder_decoder: bool, task_prompt: str, chat: bool, limits: tuple[int, int]
    ) -> None:
        if chat and (encoder_decoder or not tokenizer.chat_template):
            raise ConfigError("data_loader.args.chat_template needs a decoder-only model whose tokenizer has one.")
        self.tokenizer = tokenizer
        self.encoder_decoder = encoder_decoder
        self.chat = chat
        self.max_input, self.max_target = limits
        self.opening, self.closing = frame_of(tokenizer)
        if chat:
            self.end = self._end_of_turn()
        else:
            self.end = end_token_id(tokenizer)
        # Inside a target these would end it, so there they are spelt out as text.
        self.stops = {self.end, end_token_id(tokenizer), tokenizer.pad_token_id}
        self.rows_with_stops = 0

        self.target_opening: list[int] = []
        self.target_closing = [self.end]
        if encoder_decoder:
            self.target_opening, self.target_closing = frame_of(tokenizer, as_target=True)
            if self.end not in self.target_closing:
                self.target_closing.append(self.end)

        # A space belongs to the word after it, as it does in the tokenizer's vocabulary. So a decoder's prompt
        # loses its last space, and `gap` puts one before the text that follows the task prompt.
        if not encoder_decoder:
            task_prompt = task_prompt.rstrip(" ")
        self.task_prompt = task_prompt
        self.gap = " "
        if chat or task_prompt[-1:].isspace():
            self.gap = ""

        self._check_limits()

    def _check_limits(self) -> None:
        """Each limit must leave room for at least one token of text."""
        if len(self._prompt_ids("")) >= self.max_input:
            raise ConfigError(f"data_loader.args.max_input_length: {self.max_input} leaves no room beside the prompt.")

        if self.max_target <= len(self.target_opening) + len(self.target_closing):
            raise ConfigError(f"data_loader.args.max_target_length: {self.max_target} leaves no room for text.")

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, question: str, answer: str | None) -> str:
        """Both turns, or with no `answer` the template's prompt for one."""
        turns = [{"role": "user", "content": question}]
        if answer is not None:
            turns.append({"role": "assistant", "content": answer})
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=answer is None)

    def _end_of_turn(self) -> int:
        """The special token with which the template closes an answer. It need not be the end-of-text token."""
        end_of_text = end_token_id(self.tokenizer)
        after_answer = self._render("a", _ANSWER).rpartition(_ANSWER)[2]

        added_tokens = self.tokenizer.added_tokens_decoder
        for token_id in self._encode(after_answer):
            if token_id in added_tokens and added_tokens[token_id].special:
                return token_id
        return end_of_text

    def _prompt_ids(self, text: str) -> list[int]:
        """The whole prompt, however long."""
        if self.chat:
            # As far as it is tokenized the same with an answer, which may take the prompt's last space or line break.
            question = text + self.task_prompt
            alone = self._encode(self._render(question, None).rstrip(" "))
            return _common_start(alone, self._encode(self._render(question, _ANSWER))) or [self.end]

        if self.encoder_decoder:
            prompt = self.task_prompt.strip()
            if text and prompt:
                prompt = self.task_prompt.lstrip() + self.gap + text
            elif text:
                prompt = text
            ids = self.opening + self._encode(prompt) + self.closing
        else:
            ids = self.opening + self._encode(text + self.task_prompt)
        return ids or [self.end]  # a model cannot run on no tokens

    def as_code(self, plain: bool) -> str:
        """`_prompt_ids`, or `start` for a plain language model, as two lines for the model card."""
        before = self.opening
        prompt = f"text + {self.task_prompt!r}"
        after = []
        if self.encoder_decoder:
            prompt = f"{(self.task_prompt + self.gap).lstrip()!r} + text"
            after = self.closing
        elif self.chat:
            before = []
            turns = f'[{{"role": "user", "content": {prompt}}}]'
            prompt = f"tokenizer.apply_chat_template({turns}, tokenize=False, add_generation_prompt=True)"
        elif plain:
            before = self.opening or [self.end]
            prompt = "text"

        ids = "tokenizer.encode(prompt, add_special_tokens=False)"
        if self.chat:
            rendered = self._encode(self._render(f"a{self.task_prompt}", None))
            if left_to_answer := len(rendered) - len(self._prompt_ids("a")):
                ids += f"[:-{left_to_answer}]"
        if before:
            ids = f"{before} + {ids}"
        if after:
            ids = f"{ids} + {after}"
        return f"prompt = {prompt}\n    ids = torch.tensor([{ids}])"

    def prompt(self, text: str) -> tuple[list[int], bool]:
        """The ids, and whether `text` was cut."""
        kept, ids = self.fit(text)
        return ids, kept != text

    def fit(self, text: str) -> tuple[str, list[int]]:
        """As much of `text` as fits, and the prompt with that. It loses its end, or on truncation_side left its start.

        The text is cut rather than the ids, to keep the task prompt and the template.
        """
        short = cut_text(self.tokenizer, text, self.max_input)
        ids = self._prompt_ids(short)
        if len(ids) <= self.max_input:
            return text, ids
        if not self.tokenizer.is_fast:  # it cannot say where its tokens are, so find the most characters that fit
            fitting = bisect.bisect_right(range(len(short)), self.max_input, key=lambda size: self._length(short, size))
            kept = self._keep(short, fitting - 1)
            return kept, self._prompt_ids(kept)

        encoded = self.tokenizer(short, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        sizes = [end for _, end in encoded["offset_mapping"]]  # the characters that it takes to keep each token
        if self.tokenizer.truncation_side == "left":
            sizes = [len(short) - start for start, _ in reversed(encoded["offset_mapping"])]
        # The shorter text may be tokenized differently where it meets the rest, so repeat until it fits.
        kept_tokens = len(sizes)
        while len(ids) > self.max_input:
            kept_tokens -= len(ids) - self.max_input
            kept = self._keep(short, sizes[kept_tokens - 1] if kept_tokens > 0 else 0)
            ids = self._prompt_ids(kept)
        return kept, ids

    def _keep(self, text: str, characters: int) -> str:
        if self.tokenizer.truncation_side == "left":
            return text[len(text) - characters :]
        return text[:characters]

    def _length(self, text: str, characters: int) -> int:
        return len(self._prompt_ids(self._keep(text, characters)))

    def start(self, text: str) -> list[int]:
        """The prompt of a plain language model: the start of a document, and then `text`."""
        document_start = self.opening or [self.end]
        return document_start + self._encode(text)

    def target(self, text: str, continues: bool = True) -> tuple[list[int], bool]:
        """The ids up to and including the end token, and whether `text` was cut. One that is cut has no end token."""
        text = cut_text(self.tokenizer, text, self.max_target, side="right")
        if self.encoder_decoder:
            ids = self.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
        elif continues and not self.chat:
            ids = self._encode_continuation(text)
        else:
            ids = self._encode(text)
        return self._closed(self.target_opening + self._spell_out_stops(ids, text))

    def answer(self, question: str, prompt: list[int], text: str) -> tuple[list[int], list[int], bool]:
        """For a chat: the template's rendering of both turns, as (context, target, whether `text` was cut).

        `question` and `prompt` are what `fit` gave.
        """
        text = cut_text(self.tokenizer, text, self.max_target, side="right")
        question = cut_text(self.tokenizer, question, self.max_input)
        whole = self._encode(self._render(question + self.task_prompt, text))
        context = _common_start(prompt, whole)
        ids = whole[len(context) :]

        # The turn ends at the first end token that is not one of the answer's own.
        own_ends = self._encode(text).count(self.end)
        ends = [place for place, token_id in enumerate(ids) if token_id == self.end][own_ends:]
        if ends:
            ids = ids[: ends[0]]
        return context or [self.end], *self._closed(self._spell_out_stops(ids, text))

    def lead(self) -> tuple[str, list[int]]:
        """What a decoder-only model learns to write before its answer, and the ids that hold it."""
        if self.encoder_decoder:
            return "", []
        if not self.chat:
            return self.gap, []
        whole = self._encode(self._render(f"a{self.task_prompt}", _ANSWER))
        start = len(self._prompt_ids("a"))
        text = self.tokenizer.decode(whole, clean_up_tokenization_spaces=False)
        text = text.removeprefix(self.tokenizer.decode(whole[:start], clean_up_tokenization_spaces=False))
        if _ANSWER not in text:  # the tokenizer cannot write it
            return "", []
        return text.partition(_ANSWER)[0], whole[start:]

    def _closed(self, ids: list[int]) -> tuple[list[int], bool]:
        if len(ids) + len(self.target_closing) > self.max_target:
            return ids[: self.max_target], True
        return ids + self.target_closing, False

    def _spell_out_stops(self, ids: list[int], text: str) -> list[int]:
        literal = {token_id for token_id in self.stops.intersection(ids) if self._token(token_id) in text}
        if not literal:
            return ids
        self.rows_with_stops += 1
        spelt = []
        for token_id in ids:
            spelt += self._as_text(self._token(token_id)) if token_id in literal else [token_id]
        return spelt

    def _token(self, token_id: int) -> str:
        return self.tokenizer.convert_ids_to_tokens(token_id)

    def _as_text(self, token: str) -> list[int]:
        ids = self.tokenizer(token, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if self.stops.intersection(ids):  # SentencePiece has it among its pieces too
            ids = self._encode(token[:1]) + self._encode(token[1:])
        return [token_id for token_id in ids if token_id not in self.stops]

    def _encode_continuation(self, text: str) -> list[int]:
        """Encode it after a placeholder prompt, since many tokenizers put a space before whatever comes first."""
        prefix = f"a{self.task_prompt}"
        prefix_ids = self._encode(prefix)
        joined_ids = self._encode(prefix + self.gap + text)
        boundary = len(prefix_ids)
        if joined_ids[:boundary] == prefix_ids:
            return joined_ids[boundary:]
        return self._encode(self.gap + text)  # one token spanned the boundary


def _common_start(one: list[int], other: list[int]) -> list[int]:
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return one[:length]
