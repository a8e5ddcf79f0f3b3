"""Reading a file's rows, in any of their usual layouts, as two conversations that differ in the answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from data_loader.data_files import DataFiles
from recipes.generation.chat_template import common_length
from recipes.generation.conversations import _LISTS_OF_TURNS, Conversation, ConversationReader, _as_context, _Row
from recipes.generation.turns import ROLES
from utils.errors import DataError, format_names
from utils.text.records import look_up
from utils.text.source import DataFile
from utils.types import Json, JsonObject

_OTHER_PROMPTS = ("question", "query", "input")  # columns, beside those that the chat recipe knows
_PROMPTS = (*_LISTS_OF_TURNS, "prompt", "instruction", *_OTHER_PROMPTS)
_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)  # as in Anthropic's hh-rlhf
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


@dataclass
class PreferencePair(Conversation):
    """The conversation with the chosen answer. In each of the two, only the turns of the answer are learnt."""

    rejected: Conversation = field(kw_only=True)


@dataclass
class PairReader(ConversationReader):
    answer_columns: tuple[str, str] = ("chosen", "rejected")
    layouts: dict[str, str] = field(default_factory=dict)  # of a file's plain answers, each with its first place

    def read(self, files: DataFiles, path: Path, is_input: bool = False, **options: Json) -> Iterator[Conversation]:
        self.layouts.clear()
        return super().read(files, path, is_input, **options)

    def _title_rows(self, file: DataFile) -> int:
        """The header may also be known by the chosen answer's column."""
        return ConversationReader._title_rows(replace(self, messages_column=self.answer_columns[0]), file)

    def _conversation(self, row: _Row, is_input: bool) -> Conversation:
        """Return a PreferencePair. An input to predict on is one conversation."""

        def ending_with(column: str) -> Conversation:
            return ConversationReader._conversation(replace(self, target_column=column), row, is_input)

        if is_input:
            return ending_with(self.answer_columns[0])
        for side, column in zip(("chosen", "rejected"), self.answer_columns, strict=True):
            if look_up(row.values, column, missing=...) is ...:
                raise DataError(
                    f"{row.place}: it has no {column!r} among the columns {format_names(row.values)}. "
                    f"Name the {side} answer's in data_loader.args.{side}_column."
                )
        chosen, rejected = map(ending_with, self.answer_columns)

        # The turns that the two share are the prompt, of which nothing is learnt.
        shared = _shared_turns(chosen.messages, rejected.messages, row.place)
        for conversation in (chosen, rejected):
            conversation.messages[:shared] = _as_context(conversation.messages[:shared])
        return PreferencePair(**vars(chosen), rejected=rejected)

    def _messages_of(self, row: _Row, is_input: bool) -> list[JsonObject]:
        names = self.named_columns() or [*_PROMPTS, *["text"] * is_input]
        name = next((name for name in names if look_up(row.values, name) is not None), None)
        if name is None:
            return self._with_answer(row, [], str(self.target_column), is_input)
        reader = replace(self, input_column=name) if name in _OTHER_PROMPTS and not self.named_columns() else self
        return ConversationReader._messages_of(reader, row, is_input)

    def _with_answer(self, row: _Row, prompt: list[JsonObject], column: str, is_input: bool) -> list[JsonObject]:
        """Return the conversation of a column, which holds either an answer or all of it."""
        answer = self._turns(row, column, "assistant")
        openers = ("system", "user", prompt[0]["role"] if prompt else "assistant")
        if len(answer) > 1 and answer[0]["role"] in openers:
            _check_holds_prompt(answer, prompt, f"{row.place}: {column!r}")
            return answer

        self.layouts.setdefault("with a prompt" if prompt else "without", row.place)
        if len(self.layouts) > 1:
            raise DataError(f"{self.layouts['without']}: it has no prompt, and other rows have one.")
        if not prompt:
            return self._with_shared_beginning(row, answer)
        if answer and prompt[-1]["role"] == "assistant":
            raise DataError(
                f"{row.place}: its prompt ends with the assistant's turn, so {column!r} answers nothing. "
                "If another column holds the prompt, name it in data_loader.args.input_column."
            )
        return _as_context(prompt) + answer

    def _with_shared_beginning(self, row: _Row, answer: list[JsonObject]) -> list[JsonObject]:
        """Of two plain texts, the words that both begin with are the prompt."""
        texts = [turn["content"] for name in self.answer_columns for turn in self._turns(row, name, "assistant")]
        beginning = texts[0][: common_length(*texts)] if len(texts) == 2 else ""
        words = re.match(r".*\S(?=\s)", beginning, re.DOTALL)
        if not words:
            raise DataError(
                f"{row.place}: found no prompt in the columns {format_names(row.values)}, nor a beginning that both "
                "answers share. Name its column in data_loader.args.input_column."
            )
        rest = answer[0]["content"][words.end() :].lstrip()
        return [{"role": "user", "content": words[0]}, {"role": "assistant", "content": rest}]

    def _turns(self, row: _Row, column: str, role: str) -> list[JsonObject]:
        """Also read a text of "Human:" and "Assistant:" turns."""
        turns = super()._turns(row, column, role)
        if len(turns) != 1 or not isinstance(row.get(column), str) or not _TRANSCRIPT.match(turns[0]["content"]):
            return turns
        _, *parts = _SPEAKER.split(turns[0]["content"])
        spoken = zip(parts[::2], parts[1::2], strict=True)
        turns = [{"role": ROLES[speaker.lower()], "content": text.strip()} for speaker, text in spoken]
        return turns[:-1] if role == "user" and not turns[-1]["content"] else turns  # a prompt opens the answer

    def _add_reasoning(self, row: _Row, reply: JsonObject) -> None:
        """A row's reasoning belongs to neither answer: it is usually the judge's."""


def _check_holds_prompt(conversation: list[JsonObject], prompt: list[JsonObject], subject: str) -> None:
    for turn in prompt:
        if turn["role"] != "assistant" and not any(turn["content"].strip() in own["content"] for own in conversation):
            raise DataError(
                f"{subject} is a whole conversation that lacks the row's prompt. "
                "To go on without the prompt, list its column in data_loader.args.ignore_keys."
            )


def _shared_turns(chosen: list[JsonObject], rejected: list[JsonObject], place: str) -> int:
    """Return how many turns come before the answers. Each keeps at least its last."""
    for number, turns in enumerate(zip(chosen, rejected, strict=False)):
        if turns[0] != turns[1]:
            if not number or {turn["role"] for turn in turns} != {"assistant"}:
                raise DataError(f"{place}: its two conversations differ in turn {number + 1}, which is not an answer.")
            return number
    return min(len(chosen), len(rejected)) - 1
