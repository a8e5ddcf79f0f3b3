"""Byte-level tokenizers with the chat templates that trl ships, and each one's control tokens."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from recipes.generation.chat_loader import ChatLoader

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem) if FOLDER else []
_SPECIAL = (
    r'<\|[\w"]+\|>|<\uff5c[^\uff5c]+\uff5c>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>'
)
_PLAIN = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def tokenizer_for(name):
    if name not in NAMES:
        pytest.skip(f"It needs trl's {name} template.")
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )
    tokenizer.model_max_length = 8192
    tokenizer.add_tokens(sorted(set(re.findall(_SPECIAL, template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_PLAIN, template))))
    return tokenizer


def loader_of(tokenizer, folder, rows, **args):
    """`tokenizer` may be a template's name."""
    (path := folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return ChatLoader(tokenizer, data_files={"train": str(path)}, batch_size=4, **args)


def learnt_texts(tokenizer, ids, mask):
    """The text of each run of learnt tokens."""
    runs = re.finditer("1+", "".join(str(int(flag)) for flag in mask))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(port, number=1):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def result(text, number=1):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "tide", "content": text}


_PORT = {"port": {"type": "string", "description": "Which one"}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Look it up", "parameters": _PARAMETERS}}]
