"""Turning an input and a target into token ids, each within its own limit."""

from utils.errors import ConfigError
from utils.pretrained import Tokenizer, end_token_id, frame_of


class PromptFormat:
    def __init__(
        self, tokenizer: Tokenizer, encoder_decoder: bool, task_prompt: str, chat: bool, limits: tuple[int, int]
    ) -> None:
        if chat and (encoder_decoder or not tokenizer.chat_template):
            raise ConfigError("data_loader.args.chat_template needs a decoder-only model whose tokenizer has one.")
        self.tokenizer, self.encoder_decoder, self.chat = tokenizer, encoder_decoder, chat
        self.max_input, self.max_target = limits
        self.opening, self.closing = frame_of(tokenizer)
        self.end = self._end_of_turn() if chat else end_token_id(tokenizer)
        # A space belongs to the word after it, as it does in the tokenizer's vocabulary.
        self.task_prompt = task_prompt if encoder_decoder else task_prompt.rstrip(" ")
        self.gap = "" if chat or self.task_prompt[-1:].isspace() else " "
        if len(self._prompt_ids("")) >= self.max_input:
            raise ConfigError(f"data_loader.args.max_input_length: {self.max_input} leaves no room beside the prompt.")
        if self.max_target <= len(self.opening) * encoder_decoder + 1:
            raise ConfigError(f"data_loader.args.max_target_length: {self.max_target} leaves no room for text.")

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _end_of_turn(self) -> int:
        """The special token with which the template closes an answer. It need not be the end-of-text token."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "ANSWER"}]
        after = self._encode(self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2])
        special = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return next((index for index in after if index in special), end_token_id(self.tokenizer))

    def _prompt_ids(self, text: str) -> list[int]:
        if self.encoder_decoder:
            return self.opening + self._encode(f"{self.task_prompt}{self.gap}{text}".strip()) + self.closing or [
                self.end
            ]
        if self.chat:
            turn = [{"role": "user", "content": text + self.task_prompt}]
            return self._encode(self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
        return self.opening + self._encode(text + self.task_prompt) or [self.end]

    def as_code(self, plain: bool) -> str:
        """`_prompt_ids`, or `start` for a plain language model, as two lines for the model card."""
        before, prompt, after = self.opening, f"text + {self.task_prompt!r}", []
        if self.encoder_decoder:
            prompt, after = f"({self.task_prompt + self.gap!r} + text).strip()", self.closing
        elif self.chat:
            turn = f'[{{"role": "user", "content": {prompt}}}]'
            before, prompt = [], f"tokenizer.apply_chat_template({turn}, tokenize=False, add_generation_prompt=True)"
        elif plain:
            before, prompt = self.opening or [self.end], "text"
        ids = " + ".join(map(str, filter(None, [before, "tokenizer.encode(prompt, add_special_tokens=False)", after])))
        return f"prompt = {prompt}\n    ids = torch.tensor([{ids}])"

    def prompt(self, text: str) -> tuple[list[int], bool]:
        """The ids, and whether `text` was cut. Only its end is ever dropped."""
        ids = self._prompt_ids(text)
        if len(ids) <= self.max_input:
            return ids, False
        ends = [
            end
            for _, end in self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
                "offset_mapping"
            ]
        ]
        kept = len(ends)
        while len(ids) > self.max_input:
            kept -= len(ids) - self.max_input
            ids = self._prompt_ids(text[: ends[kept - 1]] if kept > 0 else "")
        return ids, True

    def start(self, text: str) -> list[int]:
        """The prompt of a plain language model: the start of a document, and then `text`."""
        return (self.opening or [self.end]) + self._encode(text)

    def target(self, text: str, continues: bool = True) -> tuple[list[int], bool]:
        """The ids up to and including the end token, and whether `text` was cut."""
        if self.encoder_decoder:
            ids = self.opening + self._encode(text)
        elif continues and not self.chat:
            # Encoded after some text, since many tokenizers put a space before whatever they are given first.
            before = f"a{self.task_prompt}"
            alone, joined = self._encode(before), self._encode(before + self.gap + text)
            clean_break = joined[: len(alone)] == alone
            ids = joined[len(alone) :] if clean_break else self._encode(self.gap + text)
        else:
            ids = self._encode(text)
        return [*ids[: self.max_target - 1], self.end], len(ids) >= self.max_target
