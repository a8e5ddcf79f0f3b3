"""The two languages of a translation model, which its tokenizer holds and the export keeps."""

from utils.errors import ConfigError, suggest
from utils.log import log
from utils.pretrained import Tokenizer


def set_languages(tokenizer: Tokenizer, source: str | None, target: str | None) -> str:
    """Returns what must go before each input: the target's code for a Marian model of several languages."""
    if not hasattr(tokenizer, "src_lang"):
        return _marian_prefix(tokenizer, source, target)

    # mBART, M2M100 and NLLB put a language's token beside each text.
    source = source or tokenizer.src_lang
    target = target or tokenizer.tgt_lang
    if not target:
        log.warning(
            "The targets are taken to be in %s, as the inputs are. Set data_loader.args.target_language.", source
        )
        target = source
    codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    for setting, code in (("source_language", source), ("target_language", target)):
        if code not in codes:
            like = [known for known in codes if known.lower().startswith(str(code).lower())]
            raise ConfigError(
                f"data_loader.args.{setting}: the tokenizer has no {code!r}. {suggest(code, like or codes)}"
            )
    tokenizer.src_lang = source
    tokenizer.tgt_lang = target
    tokenizer.init_kwargs |= {"src_lang": source, "tgt_lang": target}  # which are what it saves
    return ""


def _marian_prefix(tokenizer: Tokenizer, source: str | None, target: str | None) -> str:
    codes = [code.strip("<>") for code in getattr(tokenizer, "supported_language_codes", [])]
    if codes and target:
        if target not in codes:
            raise ConfigError(
                f"data_loader.args.target_language: the model has no {target!r}. {suggest(target, codes)}"
            )
        return f">>{target}<< "
    own = getattr(tokenizer, "source_lang", None), getattr(tokenizer, "target_lang", None)
    if source not in (None, own[0]) or target not in (None, own[1]):
        log.warning("source_language and target_language have no effect: this tokenizer has no language codes.")
    return ""
