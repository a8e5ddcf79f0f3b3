"""Turning an input and a target into token ids, each within its own limit."""

from data_loader.long_texts import cut_text
from utils.errors import ConfigError
from utils.pretrained import Tokenizer, end_token_id, frame_of


class PromptFormat:
    """Lays out a prompt and its target for the kind of model. In a BERT tokenizer's special tokens:

    encoder-decoder   [CLS] task_prompt input [SEP]              ->  [CLS] target [SEP]
    decoder-only      [CLS] input task_prompt                    ->  target [SEP]
    chat              the template around (input task_prompt)    ->  target, then the template's end of turn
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

        special_tokens = 1  # the end token
        if self.encoder_decoder:
            special_tokens += len(self.opening)
        if self.max_target <= special_tokens:
            raise ConfigError(f"data_loader.args.max_target_length: {self.max_target} leaves no room for text.")

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _end_of_turn(self) -> int:
        """The special token with which the template closes an answer. It need not be the end-of-text token."""
        end_of_text = end_token_id(self.tokenizer)
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "ANSWER"}]
        conversation = self.tokenizer.apply_chat_template(turns, tokenize=False)
        after_answer = conversation.rpartition("ANSWER")[2]

        added_tokens = self.tokenizer.added_tokens_decoder
        for token_id in self._encode(after_answer):
            if token_id in added_tokens and added_tokens[token_id].special:
                return token_id
        return end_of_text

    def _prompt_ids(self, text: str) -> list[int]:
        """The whole prompt, however long."""
        if self.chat:
            turns = [{"role": "user", "content": text + self.task_prompt}]
            prompt = self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            return self._encode(prompt)

        if self.encoder_decoder:
            prompt = (self.task_prompt + self.gap + text).strip()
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
            prompt = f"({self.task_prompt + self.gap!r} + text).strip()"
            after = self.closing
        elif self.chat:
            before = []
            turns = f'[{{"role": "user", "content": {prompt}}}]'
            prompt = f"tokenizer.apply_chat_template({turns}, tokenize=False, add_generation_prompt=True)"
        elif plain:
            before = self.opening or [self.end]
            prompt = "text"

        ids = "tokenizer.encode(prompt, add_special_tokens=False)"
        if before:
            ids = f"{before} + {ids}"
        if after:
            ids = f"{ids} + {after}"
        return f"prompt = {prompt}\n    ids = torch.tensor([{ids}])"

    def prompt(self, text: str) -> tuple[list[int], bool]:
        """The ids, and whether `text` was cut. Only its end is ever dropped."""
        text = cut_text(self.tokenizer, text, self.max_input, side="right")
        ids = self._prompt_ids(text)
        if len(ids) <= self.max_input:
            return ids, False

        # Cut the text rather than the ids, to keep the task prompt and the template. The shorter text may be
        # tokenized differently where it meets them, so repeat until it fits.
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_ends = [end for _, end in encoded["offset_mapping"]]
        kept_tokens = len(token_ends)
        while len(ids) > self.max_input:
            kept_tokens -= len(ids) - self.max_input
            kept_characters = 0
            if kept_tokens > 0:
                kept_characters = token_ends[kept_tokens - 1]
            ids = self._prompt_ids(text[:kept_characters])
        return ids, True

    def start(self, text: str) -> list[int]:
        """The prompt of a plain language model: the start of a document, and then `text`."""
        document_start = self.opening or [self.end]
        return document_start + self._encode(text)

    def target(self, text: str, continues: bool = True) -> tuple[list[int], bool]:
        """The ids up to and including the end token, and whether `text` was cut."""
        text = cut_text(self.tokenizer, text, self.max_target, side="right")
        if self.encoder_decoder:
            ids = self.opening + self._encode(text)
        elif continues and not self.chat:
            ids = self._encode_continuation(text)
        else:
            ids = self._encode(text)
        room = self.max_target - 1
        return [*ids[:room], self.end], len(ids) > room

    def _encode_continuation(self, text: str) -> list[int]:
        """Encode it after a stand-in prompt, since many tokenizers put a space before whatever comes first."""
        prefix = f"a{self.task_prompt}"
        prefix_ids = self._encode(prefix)
        joined_ids = self._encode(prefix + self.gap + text)
        boundary = len(prefix_ids)
        if joined_ids[:boundary] == prefix_ids:
            return joined_ids[boundary:]
        return self._encode(self.gap + text)  # one token spanned the boundary
