"""A conversation as the tokens of its chat template, and which of them are learnt.

What is trained is the very prompt that predicting gives for the last reply, and then that reply. For most templates
this is also what they write for the whole conversation.
"""

import bisect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from recipes.generation.chat_template import MAX_CHARACTERS, QUESTION, ChatTemplate, common_length
from recipes.generation.chat_text import ChatText, split_reasoning
from recipes.generation.conversations import Conversation
from recipes.generation.turns import KNOWN, is_learnt, unknown_key
from utils.errors import DataError
from utils.text.long_texts import LONG, cut_text
from utils.types import Json, JsonObject

Droppable = Literal["text", "reasoning", "tool_calls", "tools"]


@dataclass
class Rendering:
    ids: list[int]
    is_learnt: list[bool]  # for each token
    last_reply: str  # as the template writes it
    prompt_length: int  # the tokens before that reply


class ChatFormat:
    def __init__(self, template: ChatTemplate, may_drop: Collection[str] = (), is_strict: bool = True) -> None:
        """`is_strict` is false for a run that began before it was refused that the template leave something out."""
        self.template = template
        self.may_drop = may_drop
        self.is_strict = is_strict
        self.earlier_reasoning = 0  # how many turns have lost theirs, as a later question has come

    # Training

    def render(self, conversation: Conversation, limit: int | None = None) -> Rendering:
        """Return the tokens up to the end of the last reply. Those past `limit` may differ, or be missing."""
        conversation = replace(conversation, messages=self._first_turns(conversation.messages, limit))
        last = conversation.last_reply()
        if last is None:
            return Rendering([], [], "", 0)
        whole = ChatText(self.template, conversation, conversation.messages[: last + 1])
        prompt = self.template.write(conversation, whole.messages[:last], for_reply=True) if last else ""

        earlier = whole
        start, lacking = len(prompt), ""
        if not last:
            start, _ = whole.start_of(last)
            prompt = whole.text[:start]
        elif not whole.text.startswith(prompt):  # it goes on, as with <think>, or has the earlier turns in another way
            start, lacking = whole.start_of(last)
            earlier = ChatText(self.template, conversation, whole.messages[:last], for_reply=True)
        if self.is_strict:
            self._check_pieces(earlier, whole, lacking)
            self._check_fields(whole)

        # A last space is tokenized with the reply's first word.
        reply, stop = self._reply(whole, start)
        kept = prompt.rstrip(" ")
        ids, token_ends = self.template.tokenize(kept)
        joined = self.template.encode(prompt + reply)
        is_prefix = joined[: len(ids)] == ids
        reply_ids = [*(joined[len(ids) :] if is_prefix else self.template.encode(prompt[len(kept) :] + reply)), stop]

        learnt = [False] * len(ids) + [True] * len(reply_ids)
        for turn in range(last):
            if is_learnt(whole.messages[turn]):
                for first, after in self._spans(earlier, turn, ids, token_ends):
                    learnt[first:after] = [True] * (after - first)
        learnt[0] = False  # nothing comes before it to predict it from
        text = reply.strip().removeprefix(self.template.lead.strip()).removesuffix(self.template.tail).strip()
        return Rendering(ids + reply_ids, learnt, text, len(ids))

    def render_reply(self, conversation: Conversation, turn: int, limit: int) -> Rendering:
        """Render one reply of a long conversation, after only the last question and the calls that it answers."""
        messages = conversation.messages[: turn + 1]
        question = _last_question(messages)
        before = max((earlier for earlier in range(turn) if messages[earlier]["role"] == "assistant"), default=0)
        recent = messages[question : question + 1] + messages[max(question + 1, before) :]
        shortened = [self._shortened(message, limit, "right") for message in recent]
        return self.render(replace(conversation, messages=shortened))

    def _reply(self, whole: ChatText, start: int) -> tuple[str, int]:
        """Return the text of the last turn, and the token that ends it, which the template may not have written."""
        pieces_end = max([start, *(end for end, _ in whole.written[len(whole.messages) - 1])])
        ids, token_ends = self.template.tokenize(whole.text[pieces_end:])
        for token, length in zip(ids, [0, *token_ends], strict=False):
            if token in self.template.turn_ends:
                name = self.template.tokenizer.convert_ids_to_tokens(token)
                place = whole.text.find(name, pieces_end)
                return whole.text[start : place if place >= 0 else pieces_end + length], token
        if "tool_calls" in whole.messages[-1]:
            return whole.text[start:], self.template.call_end
        return whole.text[start:pieces_end], self.template.end

    def _spans(self, text: ChatText, turn: int, ids: list[int], token_ends: list[int]) -> Iterator[tuple[int, int]]:
        """Yield the tokens of an earlier turn. It has two parts if its text comes after the results of its calls."""
        start, _ = text.start_of(turn)
        parts = [[start, start]]
        for end, piece in text.written[turn]:
            if text.next_end(parts[-1][1]) < end:
                parts.append([end - len(piece.text), end])
            parts[-1][1] = max(end, start)

        # A token belongs to the turn if any of its characters does. An end token inside the content ends nothing.
        for start, end in parts:
            first, after, limit = (bisect.bisect_right(token_ends, at) for at in (start, end, text.next_end(end)))
            stop = next((place for place in range(after, limit) if ids[place] in self.template.turn_ends), None)
            ends_in_call = any(piece.kind == "tool_calls" and at == end for at, piece in text.written[turn])
            if stop is None and ends_in_call and self.is_strict:
                raise DataError(
                    f"{text.conversation.place}: cannot tell where the chat template ends the call in turn {turn + 1}."
                )
            yield first, after if stop is None else stop + 1

    # What the template leaves out

    def _check_pieces(self, earlier: ChatText, whole: ChatText, lacking: str) -> None:
        """Refuse a text, a call or reasoning that is not in the tokens. `lacking` is what only the prompt has."""
        messages = whole.messages
        last = len(messages) - 1
        missing = [(piece.turn, piece.kind) for piece in earlier.pieces if piece.end is None and piece.turn < last]
        missing += [(piece.turn, piece.kind) for piece in whole.pieces if piece.end is None and piece.turn == last]

        # It is usual to drop the reasoning from before the last question.
        question = _last_question(messages)
        for turn, kind in missing:
            if kind == "reasoning" and (turn < question or messages[turn].get("weight") == 0):
                self.earlier_reasoning += 1
            else:
                self._left_out(whole.conversation, kind, f"the {kind} of turn {turn + 1} ({messages[turn]['role']})")

        if lacking.strip() and any(piece.kind == "reasoning" for _, piece in whole.written[last]):
            raise DataError(
                f"{whole.conversation.place}: turn {last + 1} has reasoning, and the chat template's prompt leaves no "
                f"room for it, as it ends with {lacking!r}. Turn thinking on in data_loader.args.chat_template_kwargs, "
                'as with {"enable_thinking": true}.'
            )

    def _check_fields(self, whole: ChatText) -> None:
        """Refuse the tools, or an unknown key on a turn, if the text is the same without them."""
        conversation, messages = whole.conversation, whole.messages
        if conversation.tools and self.template.write(replace(conversation, tools=None), messages) == whole.text:
            self._left_out(conversation, "tools", "its tools")
        first_turn_with: dict[str, int] = {}
        for turn, message in enumerate(messages):
            for key in message.keys() - KNOWN:
                first_turn_with.setdefault(key, turn)
        for key, turn in sorted(first_turn_with.items()):
            others = [{name: value for name, value in message.items() if name != key} for message in messages]
            if self.template.write(conversation, others) == whole.text:
                raise unknown_key(f"{conversation.place}, turn {turn + 1}", key)

    def _left_out(self, conversation: Conversation, kind: str, what: str) -> None:
        if kind not in self.may_drop:
            raise DataError(
                f"{conversation.place}: the chat template leaves out {what}. Give it another in "
                f'tokenizer.args.chat_template, or list "{kind}" in data_loader.args.template_may_drop.'
            )

    # Generating

    def prompt(self, conversation: Conversation, turns: int, limit: int) -> tuple[list[int], bool]:
        """Return the ids that ask for a reply to the first `turns`, and whether they were truncated.

        The oldest turns go first, and then the start of the last question. The system's turn stays.
        """
        messages = conversation.messages[:turns]
        system = [self._shortened(message, limit, "right") for message in messages[:1] if message["role"] == "system"]
        recent = self._last_turns(messages[len(system) :], limit)

        def ids_of(messages: list[JsonObject]) -> list[int]:
            return self.template.encode(self.template.write(conversation, system + messages, True).rstrip(" "))

        ids = ids_of(recent)
        if len(ids) <= limit:
            return ids, len(system + recent) < len(messages)
        questions = [turn for turn, message in enumerate(recent) if message["role"] == "user"][1:]
        if questions:
            fits = bisect.bisect_left(questions[:-1], True, key=lambda turn: len(ids_of(recent[turn:])) <= limit)
            ids = ids_of(recent[questions[fits] :])
        if len(ids) > limit:
            opening = min(common_length(ids, ids_of([QUESTION])), limit * 3 // 4) if self.is_strict else 0
            ids = ids[:opening] + ids[opening - limit :]
        return ids, True

    # Keeping from the template and the tokenizer what is far past the limit

    def _first_turns(self, messages: list[JsonObject], limit: int | None) -> list[JsonObject]:
        """Return the turns up to the first reply that is sure to begin after `limit` tokens."""
        if limit is None or _is_short(messages):
            return messages
        kept = []
        tokens = 0
        for message in messages:
            kept.append(self._shortened(message, limit, "right"))
            if tokens > limit and is_learnt(message):
                break
            tokens += self._least_tokens(kept[-1]) if tokens <= limit else 0
        return kept

    def _last_turns(self, messages: list[JsonObject], limit: int) -> list[JsonObject]:
        """Return the turns from the last question that is sure to begin over `limit` tokens before the end."""
        if _is_short(messages):
            return messages
        kept = []
        tokens = 0
        for message in reversed(messages):
            kept.append(self._shortened(message, limit, "left"))
            tokens += self._least_tokens(kept[-1]) if tokens <= limit else 0
            if tokens > limit and message["role"] == "user":
                break
        return kept[::-1]

    def _least_tokens(self, message: JsonObject) -> int:
        """A template writes something between turns, and may drop their reasoning."""
        return 1 + len(self.template.encode(split_reasoning(message)[1].strip()[:MAX_CHARACTERS]))

    def _shortened(self, value: Json, limit: int, side: str) -> Json:
        """Return it with each long text cut to a little over `limit` tokens. The reasoning in one is cut by itself."""
        if isinstance(value, str):
            parts = value.split("</think>", 1)
            return "</think>".join(cut_text(self.template.tokenizer, part, limit, side) for part in parts)
        if isinstance(value, list):
            return [self._shortened(item, limit, side) for item in value]
        if isinstance(value, dict) and not _is_short(value):
            return {key: self._shortened(item, limit, side) for key, item in value.items()}
        return value


def _last_question(messages: list[JsonObject]) -> int:
    return max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=-1)


def _is_short(value: Json) -> bool:
    return len(repr(value)) <= LONG
