"""A GGUF file's vocabulary as a transformers tokenizer that splits as llama.cpp does, and back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....errors import CheckpointError, describe, warn
from .header import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_KEY = "tokenizer.ggml."
_CHAT = "tokenizer.chat_template"
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>"),
}
"""The tokens at which llama.cpp ends an answer, whether or not the file names them."""

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """How byte-level BPE cuts text before it merges. ``names`` are values of the setting "pre"."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    """A word that is a token is not merged. Such tokenizers also add BOS unless told not to."""


_SPLITTINGS = (
    Splitting(("gpt-2", "phi-2", "mpt", "olmo", "mellum"), (_GPT2,)),
    Splitting(("smollm", "starcoder", "refact", "command-r", "exaone"), (r"\p{N}", _GPT2)),
    Splitting(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_words(""),)),
    Splitting(("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"), (_words("{1,3}"),), True),
    Splitting(("dbrx", "smaug-bpe"), (_words("{1,3}"),)),
    Splitting(("tekken",), (_cased_words("", ""),), True),
    Splitting(("gpt-4o",), (_cased_words(f"{_SUFFIX}?", "{1,3}"),)),
)
_DEFAULT = Splitting(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    tokens = metadata.get(f"{_KEY}tokens", list, [], str)
    kinds = metadata.get(f"{_KEY}token_type", list, [NORMAL] * len(tokens), int)
    if len(kinds) != len(tokens):
        raise metadata.error(f"it has {len(tokens)} tokens, but {len(kinds)} token types")
    return tokens, kinds


def end_tokens(metadata: Metadata) -> list[int]:
    """The tokens that end an answer."""
    tokens, _ = _tokens(metadata)
    named = [metadata.get(f"{_KEY}{name}_token_id", int, -1) for name in ("eos", "eot", "eom")]
    found = [*named, *(index for index, token in enumerate(tokens) if token in _ENDS)]
    return [index for index in dict.fromkeys(found) if 0 <= index < len(tokens)]


def to_tokenizer(metadata: Metadata) -> Any:
    """transformers runs its chat template in a sandbox, as it does any other."""
    from tokenizers import AddedToken
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    if (model := metadata.get(f"{_KEY}model", str, "none")) not in ("gpt2", "llama"):
        raise metadata.error(f"its tokenizer is {model[:40]!r}, and we read 'gpt2' and 'llama'")
    tokens, kinds = _tokens(metadata)
    ids = {token: index for index, token in enumerate(tokens)}
    try:
        backend, adds_bos = (_byte_level if model == "gpt2" else _sentencepiece)(metadata, ids)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise metadata.error(f"its tokenizer is not usable ({describe(error)})") from error
    # llama.cpp drops the space after Phi-3's special tokens, and knows the model by its name.
    name = metadata.get("general.name", str, "").lower()
    strips = "phi-3" in name or "phi3" in name
    for token, kind in zip(tokens, kinds, strict=True):
        if token and kind in (UNKNOWN, CONTROL, USER_DEFINED):
            rstrip = strips and token not in _UNSTRIPPED
            options = {"special": kind != USER_DEFINED, "normalized": False, "rstrip": rstrip}
            backend.add_tokens([AddedToken(token, **options)])
    usual = {"unk": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    special = {
        name: tokens[index]
        for name, key in _SPECIAL.items()
        if 0
        <= (index := metadata.get(f"{_KEY}{key}_token_id", int, usual.get(name, -1)))
        < len(tokens)
    }
    added = [
        name
        for name, default in (("bos", adds_bos), ("eos", False))
        if metadata.get(f"{_KEY}add_{name}_token", bool, default) and name in special
    ]
    if added:
        one = ["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added)
        ends = [{"id": n, "ids": [ids[special[n]]], "tokens": [special[n]]} for n in added]
        two = [f"{'$B' if piece == '$A' else piece}:1" for piece in one]
        backend.post_processor = TemplateProcessing(one, one + two, ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_templates(metadata),
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{f"{name}_token": token for name, token in special.items()},
    )


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    keys = [key for key in metadata.values if key.startswith(f"{_CHAT}.")]
    named = {key.removeprefix(f"{_CHAT}."): metadata.get(key, str) for key in keys}
    default: str | None = metadata.get(_CHAT, str, None)
    return (named | ({"default": default} if default else {})) if named else default


def _byte_level(metadata: Metadata, ids: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds BOS by default."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    name = metadata.get(f"{_KEY}pre", str, "default")
    if name == "default":
        warn(
            f"{metadata.file} does not say how to split text. Like llama.cpp, we use a default "
            "rule, which may not be the model's. A newer conversion of the model would say."
        )
    if (splitting := next((s for s in (*_SPLITTINGS, _DEFAULT) if name in s.names), None)) is None:
        raise metadata.error(f"its tokenizer splits text by the rule {name[:40]!r}, which we lack")
    pairs = (merge.partition(" ")[::2] for merge in metadata.get(f"{_KEY}merges", list, ..., str))
    merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.takes_whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.takes_whole_words


def _sentencepiece(metadata: Metadata, ids: dict[str, int]) -> tuple[Any, bool]:
    """SentencePiece's BPE joins the neighbours whose union has the best score."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores = metadata.get(f"{_KEY}scores", list, ..., float)
    if len(scores) <= max(ids.values(), default=0):
        raise metadata.error("it has fewer scores than tokens")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    has_prefix = metadata.get(f"{_KEY}add_space_prefix", bool, True)
    steps = [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1)] * has_prefix)
    return backend, True


_PROBES = (
    "Hello, world! It's John's (and THEY'LL, WE'Re) 12345678 or 3.14, x2 1,000 2024-12-31 #42.",
    "def f(x):\n\tif x >= 10:\n        return {'a': [1, 22, 333]}  # ok?!\r\n\n\n  done /usr/\n",
    "camelCase HTTPServer snake_case, “quotes” — naïve café; Привет, мир. 你好，世界！ 🦙 ½ ①",  # noqa: RUF001
    "two  spaces,   three, ...!!!\n\n\nand the end ",
)


def from_tokenizer(tokenizer: Any, rows: int, file: Any) -> dict[str, Any]:
    """The metadata by which llama.cpp splits text as ``tokenizer`` does, or a bare cause.

    Each splitting rule is tried on some texts, and on a sample of the vocabulary's own words.
    ``rows`` are those of the embedding, to which the vocabulary is padded.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = {} if backend is None else json.loads(backend.to_str())["model"]
    if model.get("type") != "BPE":
        raise CheckpointError("its tokenizer is not a fast BPE one, which is all that we write")
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(names) >= rows:
        raise CheckpointError(f"its tokenizer has {max(names) + 1} tokens, and the model {rows}")
    values = _common(tokenizer, names, rows, model.get("byte_fallback", False))
    words = [tokenizer.decode([index]) for index in sorted(names)[:: len(names) // 2000 + 1]]
    plain = [word for word in words if word.isascii() and word not in tokenizer.get_added_vocab()]
    texts = [*_PROBES, "Words: " + " ".join(plain), "Joined" + "".join(plain)]
    # llama.cpp differs here for whole families, such as Mistral and Qwen, so these only warn.
    added = list(tokenizer.get_added_vocab())[:200]
    edges = [" a", "e\u0301", *(f"a{token}b {token}\nc" for token in added)]
    wanted = tokenizer([*texts, *edges], verbose=False)["input_ids"]
    fitting = []
    for candidate in _candidates(model, values[f"{_KEY}tokens"]):
        found = to_tokenizer(Metadata(file, values | candidate))([*texts, *edges])["input_ids"]
        differ = [
            text for text, a, b in zip([*texts, *edges], found, wanted, strict=True) if a != b
        ]
        if not differ:
            return values | candidate
        if set(differ).isdisjoint(texts):
            fitting.append((differ, candidate))
    if not fitting:
        raise CheckpointError("llama.cpp would split text differently from its tokenizer")
    differ, candidate = min(fitting, key=lambda pair: len(pair[0]))
    warn(
        f"llama.cpp splits ordinary text as this tokenizer does, but not {differ[0]!a}. It does "
        "not normalize Unicode, and has its own rules for spaces at the start and by added tokens."
    )
    return values | candidate


def end_settings(ends: list[int], values: dict[str, Any], file: Any) -> dict[str, Any]:
    """The settings to add, so that each of ``ends`` still ends an answer."""
    known = end_tokens(Metadata(file, values))
    free = [
        key for name in ("eos", "eot", "eom") if (key := f"{_KEY}{name}_token_id") not in values
    ]
    missing = [index for index in ends if index not in known]
    if lost := missing[len(free) :]:
        warn(f"GGUF names three tokens that end an answer, so {lost} will not. Use stop strings.")
    return dict(zip(free, missing, strict=False))


def _common(tokenizer: Any, names: dict[int, str], rows: int, has_bytes: bool) -> dict[str, Any]:
    def kind(index: int) -> int:
        if (added := added_tokens.get(index)) is not None:
            is_unknown = has_bytes and index == tokenizer.unk_token_id
            return UNKNOWN if is_unknown else CONTROL if added.special else USER_DEFINED
        if index not in names:
            return UNUSED
        return (
            BYTE if has_bytes and names[index][:3] == "<0x" and len(names[index]) == 6 else NORMAL
        )

    added_tokens, ends = tokenizer.added_tokens_decoder, tokenizer("a")["input_ids"]
    values = {
        "tokens": [names.get(index, f"[PAD{index}]") for index in range(rows)],
        "token_type": list(map(kind, range(rows))),
        "add_bos_token": ends[0] == tokenizer.bos_token_id,
        "add_eos_token": ends[-1] == tokenizer.eos_token_id,
    }
    for name, key in _SPECIAL.items():
        if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
            values[f"{key}_token_id"] = index
    given = tokenizer.chat_template
    templates = dict(given) if isinstance(given, dict) else {"default": given} if given else {}
    chat: dict[str, Any] = {_CHAT: templates.pop("default")} if "default" in templates else {}
    if templates:
        chat |= {f"{_CHAT}s": list(templates)} | {f"{_CHAT}.{k}": v for k, v in templates.items()}
    return {_KEY + key: value for key, value in values.items()} | chat


def _candidates(model: dict[str, Any], tokens: list[str]) -> Iterator[dict[str, Any]]:
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    if model.get("byte_fallback"):
        ranks = {a + b: rank for rank, (a, b) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        for has_prefix in (True, False):
            found = {"model": "llama", "pre": "default", "scores": scores}
            plain = {_KEY + k: v for k, v in (found | {"add_space_prefix": has_prefix}).items()}
            yield plain
            if set(_UNSTRIPPED) | {"</s>"} <= set(tokens):  # llama.cpp needs them, given this name
                yield plain | {"general.name": "phi3"}
        return
    for splitting in _SPLITTINGS:
        if splitting.takes_whole_words == bool(model.get("ignore_merges")):
            found = {
                "model": "gpt2",
                "pre": splitting.names[0],
                "merges": list(map(" ".join, merges)),
            }
            yield {_KEY + key: value for key, value in found.items()}
