"""Reading a file's rows, in any of their usual layouts, as conversations."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_loader.data_files import DataFiles
from data_loader.readers import Record, data_file
from data_loader.text_loader import text_of
from recipes.generation.turns import MARKS, REASONING, TurnReader, is_learnt, is_missing, is_turn, parsed, unknown_key
from utils.errors import DataError, format_names
from utils.text.json_files import has_an_object_a_line, read_document
from utils.text.missing_column import SAMPLE_ROWS
from utils.text.records import cleaned, fold, look_up
from utils.text.source import DataFile
from utils.types import Json, JsonObject

_LISTS_OF_TURNS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response", "answer", "chosen", "target")  # columns that may hold a last reply
_INPUTS = ("context", "contexts", "developer", "documents", "history", "input", "passage")  # that a reply may rest on
_TURNS_AS_JSON = re.compile(r'\s*(\[\s*)?\{.*"(role|from)"\s*:', re.DOTALL)
_TURNS_AS_PYTHON = re.compile(r"\s*(\[\s*)?\{.*'(role|from)'\s*:", re.DOTALL)
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")  # in a column of reasoning
# What a run that began before these were read goes on without.
LATER_KEYS = (*MARKS, "functions", "chat_template_kwargs", "system_prompt", "context")


@dataclass
class Conversation:
    messages: list[JsonObject]  # see turns.py
    place: str  # the file and line, for messages
    tools: list[Json] | None = None
    record: Record | None = field(default=None, repr=False)
    options: JsonObject = field(default_factory=dict)  # for the template

    def last_reply(self) -> int | None:
        """Return the number of the last turn that is learnt."""
        return max((number for number, message in enumerate(self.messages) if is_learnt(message)), default=None)


@dataclass
class ConversationReader(TurnReader):
    # The loader's settings, for files with names of their own.
    messages_column: str | None = None
    input_column: str | None = None
    target_column: str | None = None

    unread_columns: set[str] = field(default_factory=set)  # found so far
    found_columns: set[str] = field(default_factory=set)  # those of the settings above that some row has

    def read(self, files: DataFiles, path: Path, is_input: bool = False, **options: Json) -> Iterator[Conversation]:
        """Yield a file's conversations. An input to predict on needs no answer, and may be a plain `text`."""
        file = data_file(path, **files.options)
        rows = []
        if file.format in ("json", "jsonl") and not has_an_object_a_line(file, file.format == "jsonl"):
            rows = self._whole_conversations(read_document(file))
        records = [cleaned(Record(row, path, number, "row")) for number, row in enumerate(rows, 1)]

        if title_rows := self._title_rows(file):
            options["skip_rows"] = title_rows
        for record in records or files.records(path, [], **options):
            values = dict(record.raw or record)  # texts are neither trimmed nor normalised
            if file.format in ("parquet", "datasets") and self.is_strict:  # whose objects all get every key
                values = {name: _without_nulls(value) for name, value in values.items()}
            if self.is_strict:
                values = _beside(values, self.input_column or self.messages_column) | values
            row = _Row(record, {name: value for name, value in values.items() if fold(name) not in self.ignored})
            conversation = self._conversation(row, is_input)
            unread = [name for name in row.values if fold(name) not in row.read]
            if self.is_strict and not is_input:
                _check_no_input_is_lost(row, unread, conversation.messages)
            self.unread_columns.update(unread)
            self.found_columns.update(name for name in self.named_columns() if look_up(row.values, name) is not None)
            yield conversation

    def _title_rows(self, file: DataFile) -> int:
        """Return how many lines stand above a table's header, which is the first to name a conversation's column."""
        if file.format not in ("csv", "tsv") or file.skip_rows or file.header or "sep=" in file.start[:6].lower():
            return 0
        names = {*_LISTS_OF_TURNS, "prompt", "instruction", "text", *map(fold, self.named_columns())}
        for number, line in itertools.islice(file.lines(), SAMPLE_ROWS):
            if names & {fold(name.strip(' "')) for name in re.split("[,;\t|]", line.strip())}:
                return number - 1
            if line.count('"') % 2:  # a quoted cell goes on, so the rows have begun
                break
        return 0

    def named_columns(self) -> list[str]:
        return [name for name in (self.messages_column, self.input_column) if name]

    def _whole_conversations(self, documents: list[Json]) -> list[JsonObject]:
        """Return the rows of JSON whose lists are of turns, which would be taken for rows. Empty for any other."""
        if len(documents) == 1 and isinstance(documents[0], list) and not _is_turns(documents[0]):
            documents = documents[0]
        names = [*_LISTS_OF_TURNS, *map(fold, self.named_columns())]
        if all(map(_is_turns, documents)):
            return [{self.messages_column or "messages": turns} for turns in documents]
        if len(documents) == 1 and isinstance(row := documents[0], dict):
            return [row] * any(fold(name) in names and _is_turns(value, pairs=True) for name, value in row.items())
        return []

    def _conversation(self, row: "_Row", is_input: bool) -> Conversation:
        messages = self._messages_of(row, is_input)
        if not messages:
            raise DataError(f"{row.place}: the conversation is empty.")
        if self.is_strict and messages[-1]["role"] == "assistant":
            self._add_reasoning(row, messages[-1])
        for name in ("system", "system_prompt"):
            system = self._turns(row, name, "system")
            if messages[0]["role"] != "system":
                messages = system + messages
            elif self.is_strict and system and system[0]["content"].strip() not in messages[0]["content"]:
                raise unknown_key(row.place, name, "differs from the conversation's own system turn")
        if not is_input and not self._is_row_wanted(row):
            messages = _as_context(messages)

        tools = row.parsed("tools", list)
        tools = list(map(_as_tool, tools + row.parsed("functions", list))) if self.is_strict else tools
        options = self.fields(row.parsed("chat_template_kwargs", dict))
        options = {key: value for key, value in options.items() if value not in ("", [], {})}
        return Conversation(messages, row.place, tools or None, row.record, options)

    def _add_reasoning(self, row: "_Row", reply: JsonObject) -> None:
        """Give the last reply the row's reasoning, unless it has its own, or the column only says whether it thinks."""
        for name in REASONING:
            has_own = "reasoning_content" in reply or "</think>" in reply["content"]
            text = look_up(row.values, name)
            if has_own or name in row.read or not isinstance(text, str) or text.strip().lower() in ("", *_SWITCHES):
                continue
            if text.strip() not in reply["content"]:
                reply["reasoning_content"] = row.get(name)

    def _is_row_wanted(self, row: "_Row") -> bool:
        """A `label` is a mark only if it is true or false, as in KTO's files. Any other names a class."""
        label = None if "label" in row.read else str(look_up(row.values, "label")).strip().lower()
        if label in ("0", "0.0", "-1", "-1.0"):
            raise unknown_key(row.place, "label", f"is {label}, which may be a class, or a bad answer (write false)")
        keys = [key for key in MARKS if key not in row.read and (key != "label" or label in ("true", "false"))]
        return self.is_wanted({key: row.get(key) for key in keys}, row.place)

    def _messages_of(self, row: "_Row", is_input: bool) -> list[JsonObject]:
        has_named_input = self.is_strict and self.input_column and row.get(self.input_column) is not None
        names = [self.messages_column] if self.messages_column else _LISTS_OF_TURNS
        name = next((name for name in names if not is_missing(look_up(row.values, name))), None)
        if has_named_input or not name:
            return self._from_columns(row, is_input)

        messages = self.messages(row.parsed(name, list), row.place)
        if not self.is_strict:
            return messages
        if self.target_column:
            return self._with_answer(row, messages, self.target_column, is_input)
        if messages and messages[-1]["role"] != "assistant" and not is_input:
            for name in _ANSWERS:
                if not is_missing(look_up(row.values, name)):
                    advice = "may hold the last reply. If it does, name it in data_loader.args.target_column"
                    raise unknown_key(row.place, name, advice)
        return messages

    def _from_columns(self, row: "_Row", is_input: bool) -> list[JsonObject]:
        question = self.input_column or "prompt"
        answer = self.target_column or "completion"
        if not self.input_column and row.get("instruction") is not None:
            question = "instruction"
            answer = self.target_column or "output"
        elif is_input and row.get(question) is None:
            question = "text"
        if row.get(question) is None:
            raise _no_conversation(row)

        messages = self._turns(row, question, "user")
        if not messages and self.is_strict and question != "instruction":
            messages = [{"role": "user", "content": ""}]
        if question == "instruction":  # Alpaca's input, or Dolly's context, follows it after a blank line
            earlier = messages[:-1] if self.is_strict else []
            parts = messages[len(earlier) :] + self._turns(row, "input", "user") + self._turns(row, "context", "user")
            messages = [*earlier, {"role": "user", "content": "\n\n".join(part["content"] for part in parts)}]
        messages = self._with_answer(row, messages, answer, is_input)
        if question == "instruction" or (self.is_strict and "history" not in row.read and _has_history(row)):
            history = self.messages(row.parsed("history", list), f"{row.place}, history")
            messages = (history if question == "instruction" else _as_context(history)) + messages
        return messages

    def _with_answer(self, row: "_Row", prompt: list[JsonObject], column: str, is_input: bool) -> list[JsonObject]:
        """Return the prompt, of which nothing is learnt, and then the column's turns."""
        if not is_input and look_up(row.values, column, missing=...) is ...:
            raise _no_conversation(row)
        answer = self._turns(row, column, "assistant")
        if not self.is_strict:
            return prompt + answer
        if answer[: len(prompt)] == prompt:  # files of preferences repeat it
            answer = answer[len(prompt) :]
        return _as_context(prompt) + answer

    def _turns(self, row: "_Row", column: str, role: str) -> list[JsonObject]:
        """Return a column's text as one turn, or the turns that it holds."""
        value = row.get(column)
        if self.is_strict and row.record.delimiter and _TURNS_AS_JSON.match(value or ""):
            value = _turns_in_cell(value, row.place, column)
        elif self.is_strict and row.record.delimiter and _TURNS_AS_PYTHON.match(value or ""):
            raise DataError(
                f"{row.place}: {column!r} holds turns in Python's notation. Write them, or the file, as JSON."
            )
        if isinstance(value, list) or is_turn(value):
            return self.messages(value if isinstance(value, list) else [value], row.place)
        if is_missing(value):
            return []
        return [{"role": role, "content": text_of(row.values.with_values({column: value}), column)}]


class _Row:
    """A record's values, and which of its columns have been asked for."""

    def __init__(self, record: Record, values: JsonObject) -> None:
        self.record = record
        self.place = record.place
        self.values = record.with_values(values)
        self.read: set[str] = set()

    def get(self, name: str) -> Json:
        self.read |= {fold(name), fold(name.partition(".")[0])}
        return look_up(self.values, name)

    def parsed(self, name: str, kind: type) -> Json:
        """Return the column's list or object, which is empty if the row has none."""
        value = self.get(name)
        return kind() if is_missing(value) else parsed(value, kind, self.place, name)


def _check_no_input_is_lost(row: _Row, unread: list[str], messages: list[JsonObject]) -> None:
    """Refuse an unread column that is named like an input, unless a turn has its text already."""
    for name in unread:
        value = row.values[name]
        if fold(name) not in _INPUTS or is_missing(value) or value in ([], {}):
            continue
        if not isinstance(value, str) or not any(value.strip() in message["content"] for message in messages):
            raise unknown_key(row.place, name, "would not reach the model. If it should, write it into a turn")


def _no_conversation(row: _Row) -> DataError:
    return DataError(
        f"{row.place}: found no conversation in the columns {format_names(row.values)}. It may be under messages or "
        "conversations, prompt and completion, or instruction, input and output. For other names, set "
        "data_loader.args.messages_column, or input_column and target_column."
        + (" If lines come before the header, set data_loader.args.skip_rows." if row.record.delimiter else "")
    )


def _beside(values: JsonObject, column: str | None) -> JsonObject:
    """Return what a nested column's object also holds, such as the tools beside input.messages."""
    path, _, last = (column or "").rpartition(".")
    parent = look_up(Record(values, "", 0), path) if path else None
    return {key: value for key, value in parent.items() if fold(key) != fold(last)} if isinstance(parent, dict) else {}


def _has_history(row: _Row) -> bool:
    """Return whether it has earlier turns, and not a text of that name."""
    history = look_up(row.values, "history")
    return isinstance(history, list) or str(history).startswith(("[[", "[{"))


def _as_tool(tool: Json) -> Json:
    """Return a bare function in the wrapping that templates take."""
    is_bare = isinstance(tool, dict) and "name" in tool and not {"type", "function"} & tool.keys()
    return {"type": "function", "function": tool} if is_bare else tool


def _is_turns(value: Json, pairs: bool = False) -> bool:
    """A list of whole exchanges counts only with `pairs`, as they could as well be rows."""
    if not isinstance(value, list) or not value or not is_turn(value[0]):
        return False
    return pairs or bool({"role", "from"} & set(map(fold, value[0])))


def _turns_in_cell(text: str, place: str, column: str) -> Json:
    """Return the turns that a table's cell holds as JSON. Any other text, even if it is JSON, stays text."""
    try:
        turns = parsed(text if text.lstrip().startswith("[") else f"[{text}]", list, place, column)
    except DataError:
        return text
    return turns if _is_turns(turns) else text


def _as_context(messages: list[JsonObject]) -> list[JsonObject]:
    return [message | {"weight": 0} if is_learnt(message) else message for message in messages]


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
