"""The two languages of a translation model, which its tokenizer holds and the export keeps."""

from collections.abc import Iterable

from utils.errors import ConfigError, format_names, suggest
from utils.log import log
from utils.pretrained import Tokenizer


def check_languages(tokenizer: Tokenizer, source: str | None, target: str | None, prompts: Iterable[str]) -> None:
    """Refuse a model of several languages with no target language, and a language that the model has no use for."""
    if hasattr(tokenizer, "src_lang"):
        codes = _codes(tokenizer)
        has_target = bool(target or tokenizer.tgt_lang)
    else:
        codes = _marian_codes(tokenizer)
        has_target = bool(target) or all(prompt.startswith(">>") for prompt in prompts)  # each may name its own

    if codes and not has_target:
        raise ConfigError(
            "data_loader.args.target_language is missing: the model writes several languages. "
            f"Give the targets' code, such as {format_names([code for code in codes if code[0].isalpha()], 3)}."
        )
    own = getattr(tokenizer, "source_lang", None), getattr(tokenizer, "target_lang", None)
    if not codes and (source not in (None, own[0]) or target not in (None, own[1])):
        raise ConfigError("data_loader.args: remove source_language and target_language. The model has no such codes.")


def set_languages(tokenizer: Tokenizer, source: str | None, target: str | None) -> str:
    """Returns what must go before each input: the target's code for a Marian model of several languages."""
    if not hasattr(tokenizer, "src_lang"):
        codes = _marian_codes(tokenizer)
        if not codes or not target:
            return ""
        _check_code("target_language", target, codes)
        return f">>{target}<< "

    # mBART, M2M100 and NLLB put a language's token beside each text.
    if not source:
        source = tokenizer.src_lang
        log.info(f"The inputs are read as {source}, the tokenizer's language (data_loader.args.source_language).")
    target = target or tokenizer.tgt_lang or source
    _check_code("source_language", source, _codes(tokenizer))
    _check_code("target_language", target, _codes(tokenizer))
    tokenizer.src_lang = source
    tokenizer.tgt_lang = target
    tokenizer.init_kwargs |= {"src_lang": source, "tgt_lang": target}  # which are what it saves
    return ""


def _codes(tokenizer: Tokenizer) -> list[str]:
    return list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab())


def _marian_codes(tokenizer: Tokenizer) -> list[str]:
    return [code.strip("<>") for code in getattr(tokenizer, "supported_language_codes", [])]


def _check_code(setting: str, code: str | None, codes: list[str]) -> None:
    if code not in codes:
        like = [known for known in codes if known.lower().startswith(str(code).lower())]
        raise ConfigError(f"data_loader.args.{setting}: the tokenizer has no {code!r}. {suggest(code, like or codes)}")
