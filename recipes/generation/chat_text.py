"""Where a chat template has put each piece of a conversation, and which it has left out.

Few templates mark the assistant's turns, and many rewrite the earlier ones, so writing a conversation turn by turn
would give other tokens. It is written whole, and then once more with a mark after each piece.
"""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass

from recipes.generation.chat_template import ChatTemplate
from recipes.generation.conversations import Conversation
from recipes.generation.turns import function_of, with_function
from utils.errors import DataError
from utils.types import JsonObject

_MARK = "xMARKx{}xMARKx"  # letters and digits, which no filter escapes
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))


@dataclass
class Piece:
    """A turn's text, its reasoning, or the name in one of its calls."""

    turn: int
    kind: str  # "text", "reasoning" or "tool_calls"
    text: str
    mark: int
    end: int | None = None  # in the written text, unless it is left out


class ChatText:
    """The text of `messages`, with their pieces."""

    def __init__(
        self, template: ChatTemplate, conversation: Conversation, messages: list[JsonObject], for_reply: bool = False
    ) -> None:
        self.template = template
        self.conversation = conversation
        self.messages = messages
        self.text = template.write(conversation, messages, for_reply)

        self.pieces: list[Piece] = []
        self._question_marks: dict[str, int] = {}
        self._marked = [self._with_marks(message, turn) for turn, message in enumerate(messages)]
        self._find_pieces(template.write(conversation, self._marked, for_reply))
        self.written: dict[int, list[tuple[int, Piece]]] = defaultdict(list)  # each turn's, with their ends, in order
        for piece in sorted(self.pieces, key=lambda piece: piece.end or 0):
            if piece.end is not None:
                self.written[piece.turn].append((piece.end, piece))
        self._ends = sorted(piece.end for piece in self.pieces if piece.end is not None)
        self._turns_of = {
            role: [turn for turn, message in enumerate(messages) if message["role"] == role]
            for role in ("user", "assistant")
        }

    def _with_marks(self, message: JsonObject, turn: int) -> JsonObject:
        def marked(kind: str, text: str) -> str:
            mark = len(self.pieces)
            if (
                message["role"] == "user" and kind == "text"
            ):  # equal questions stay equal, as a template may compare them
                mark = self._question_marks.setdefault(text, mark)
            self.pieces.append(Piece(turn, kind, text.strip(), mark))
            kept = text.rstrip()  # the template may trim the rest
            return kept + _MARK.format(mark) + text[len(kept) :]

        changes: JsonObject = {}
        if "reasoning_content" in message:
            changes["reasoning_content"] = marked("reasoning", message["reasoning_content"])
        thought, text = split_reasoning(message)
        if _without_tags(thought):
            thought = marked("reasoning", thought.removesuffix("</think>")) + "</think>"
        if text.strip() or message["role"] in ("user", "tool"):  # a template may ask whether the others are empty
            text = marked("text", text)
        changes["content"] = thought + text
        if calls := message.get("tool_calls"):
            names = [marked("tool_calls", function_of(call)["name"]) for call in calls]
            changes["tool_calls"] = [with_function(call, name=name) for call, name in zip(calls, names, strict=True)]
        return message | changes

    def _find_pieces(self, marked_text: str) -> None:
        parts = _ANY_MARK.split(marked_text)  # text, a mark's number, text and so on
        if "".join(parts[::2]) != self.text:
            self._search_for_pieces()
            return
        places = defaultdict(list)
        length = 0
        for part, mark in zip(parts[::2], parts[1::2], strict=False):
            length += len(part)
            places[int(mark)].append(length)
        remaining = {mark: iter(ends) for mark, ends in places.items()}
        for piece in self.pieces:
            piece.end = next(remaining.get(piece.mark, iter(())), None)

    def _search_for_pieces(self) -> None:
        """For when the marks change what the template writes, as where it looks at how a question ends."""
        done = 0
        for piece in self.pieces:
            text = _without_tags(piece.text)
            is_system = self.messages[piece.turn]["role"] == "system"  # which may be moved
            if (start := self.text.find(text, done)) >= 0:
                piece.end = start + len(text)
                done = done if is_system else piece.end

    def next_end(self, place: int) -> int:
        """Return the end of the first piece after `place`, or else of the text."""
        index = bisect.bisect_right(self._ends, place)
        return self._ends[index] if index < len(self._ends) else len(self.text)

    def start_of(self, turn: int) -> tuple[int, str]:
        """Return where the prompt for an assistant's turn would end, and the rest of it that the text lacks."""
        question, reply = (self._last_before(turn, role) for role in ("user", "assistant"))
        first = max(question, reply, 0)
        before = [found for earlier in range(first, turn) for found in self.written[earlier]]
        end, piece = max(before, key=lambda found: found[0], default=(0, None))

        # The last question and what has come since the last reply are enough to show how the prompt ends.
        if piece and reply < turn - 1:
            recent = self._marked[first:turn]
            if 0 <= question < first:
                recent.insert(0, self._marked[question])
            prompt = self.template.write(self.conversation, recent, for_reply=True)
            _, has_mark, after = prompt.rpartition(_MARK.format(piece.mark))
            if has_mark:
                after = _ANY_MARK.sub("", after)
                shared = self.template.shared_length(after, self.text[end : end + len(after)])
                return end + shared, after[shared:]

        # It opens the conversation, or follows another of the assistant's.
        header = self.template.header
        if reply >= 0 and not before:
            end, _ = self.start_of(reply)
        start = self.text.find(header, end)
        if start < 0 or not header or any(start >= own_end for own_end, _ in self.written[turn]):
            raise DataError(
                f"{self.conversation.place}: cannot tell where the chat template begins turn {turn + 1}. "
                "Put a user's turn before it."
            )
        return start + len(header), ""

    def _last_before(self, turn: int, role: str) -> int:
        """Return the number of that role's last turn before `turn`, or -1."""
        index = bisect.bisect_left(self._turns_of[role], turn)
        return self._turns_of[role][index - 1] if index else -1


def split_reasoning(message: JsonObject) -> tuple[str, str]:
    """Return the thinking block that an assistant's content begins with, if any, and the rest."""
    thought, closing, text = message["content"].partition("</think>")
    return (thought + closing, text) if closing and message["role"] == "assistant" else ("", message["content"])


def _without_tags(thought: str) -> str:
    return thought.strip().removeprefix("<think>").removesuffix("</think>").strip()
