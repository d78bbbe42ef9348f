"""Ways to give a tokenizer characters and tokens. ``add_tokens`` would put a space after each in most of them."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from transformers import AddedToken, MarianTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..config.keys import Values
from ..models.languages import is_multilingual
from .charsmap import sparing
from .files import SavedTokenizer

_SPACE = "▁"
_USER_DEFINED = 4


@dataclass(frozen=True)
class Additions:
    """
    Args:
        tokens: Texts to become one token each.
        tags: Special tokens to become ordinary ones, which ``skip_special_tokens`` keeps.
    """

    characters: tuple[str, ...]
    tokens: tuple[str, ...]
    tags: tuple[str, ...]


Edit = Callable[[PreTrainedTokenizerBase, Additions], PreTrainedTokenizerBase]


def edits_for(tokenizer: PreTrainedTokenizerBase) -> list[Edit]:
    """The least change first."""
    if isinstance(tokenizer, MarianTokenizer) and not tokenizer.separate_vocabs:
        return [_with_spm_pieces]
    if not tokenizer.is_fast:
        return [_with_added_tokens]
    marks_spaces = type(tokenizer.backend_tokenizer.decoder).__name__ == "Metaspace"
    # Only its own class can switch a tokenizer's language.
    if marks_spaces and not is_multilingual(tokenizer):
        return [_with_pieces, _with_own_pipeline]
    return [_with_pieces]


def _with_added_tokens(tokenizer: PreTrainedTokenizerBase, additions: Additions) -> PreTrainedTokenizerBase:
    edited = SavedTokenizer(tokenizer).load()
    # M2M100's ids for languages follow its vocabulary, also where its files do not list them.
    edited.add_tokens(list(getattr(edited, "lang_token_to_id", ())), special_tokens=True)
    edited.add_tokens([AddedToken(token, normalized=False) for token in additions.tokens])
    return edited


def _with_spm_pieces(tokenizer: PreTrainedTokenizerBase, additions: Additions) -> PreTrainedTokenizerBase:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    saved = SavedTokenizer(tokenizer)
    tokens = [token.replace(" ", _SPACE) for token in additions.tokens]
    pieces = [*additions.characters, *tokens]
    for path in (saved.path / "source.spm", saved.path / "target.spm"):
        model = ModelProto.FromString(path.read_bytes())
        known = {piece.piece for piece in model.pieces}
        lowest = min(piece.score for piece in model.pieces)
        for piece in (piece for piece in pieces if piece not in known):
            added = model.pieces.add(piece=piece, score=lowest)
            if piece in tokens:
                added.type = _USER_DEFINED
        rules = model.normalizer_spec
        rules.precompiled_charsmap = sparing(rules.precompiled_charsmap, additions.characters)
        path.write_bytes(model.SerializeToString())
    with saved.editing("vocab.json") as vocabulary:
        vocabulary |= tokenizer.get_added_vocab()
        for piece in pieces:
            vocabulary.setdefault(piece, len(vocabulary))
    return saved.load()


def _with_pieces(tokenizer: PreTrainedTokenizerBase, additions: Additions) -> PreTrainedTokenizerBase:
    return _saved_with_pieces(tokenizer, additions).load()


def _saved_with_pieces(tokenizer: PreTrainedTokenizerBase, additions: Additions) -> SavedTokenizer:
    saved = SavedTokenizer(tokenizer)
    with saved.editing("tokenizer.json") as backend:
        _add_pieces(backend, additions)
        for step in _steps(backend["normalizer"]):
            if step["type"] == "Precompiled":
                table = sparing(base64.b64decode(step["precompiled_charsmap"]), additions.characters)
                step["precompiled_charsmap"] = base64.b64encode(table).decode()
        for token in backend["added_tokens"]:
            if token["content"] in additions.tags:
                token |= {"special": False, "lstrip": False, "rstrip": False}
    with saved.editing("tokenizer_config.json") as config:
        config.pop("added_tokens_decoder", None)
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(config.get(key), list):
                config[key] = [token for token in config[key] if token not in additions.tags]
    return saved


def _steps(normalizer: Values | None) -> list[Values]:
    if normalizer is None:
        return []
    return normalizer.get("normalizers", [normalizer])


def _add_pieces(backend: Values, additions: Additions) -> None:
    model = backend["model"]
    added = sorted(backend["added_tokens"], key=lambda token: token["id"])
    tokens = list(additions.tokens)
    # On loading, added tokens are numbered after the pieces, unless they are among them.
    if model["type"] == "Unigram":
        vocabulary = model["vocab"]
        lowest = min(score for _, score in vocabulary)
        vocabulary += [[token["content"], lowest] for token in added if token["id"] >= len(vocabulary)]
        scores = dict.fromkeys(additions.characters, lowest) | {token: 0.0 for token in tokens if " " not in token}
        known = {piece for piece, _ in vocabulary}
        vocabulary += [[piece, score] for piece, score in scores.items() if piece not in known]
        tokens = [token for token in tokens if token not in scores]
    elif model["type"] == "BPE" and additions.characters:
        vocabulary = model["vocab"]
        vocabulary |= {token["content"]: token["id"] for token in added}
        missing = [character for character in additions.characters if character not in vocabulary]
        vocabulary |= {piece: number for number, piece in enumerate(missing, max(vocabulary.values()) + 1)}
    first = max([len(model["vocab"]), *(token["id"] + 1 for token in added)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    backend["added_tokens"] += [{"id": number, "content": token, **flags} for number, token in enumerate(tokens, first)]


def _with_own_pipeline(tokenizer: PreTrainedTokenizerBase, additions: Additions) -> PreTrainedTokenizerBase:
    """T5's class drops line breaks and runs of spaces whatever its file says, so the generic class takes its place."""
    saved = _saved_with_pieces(tokenizer, additions)
    saved.cls = PreTrainedTokenizerFast
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": True}
    with saved.editing("tokenizer.json") as backend:
        kept = [step for step in _steps(backend["normalizer"]) if not _changes_spaces(step)]
        # A word after a line break then has the tokens that it had in pretraining.
        backend["normalizer"] = {"type": "Sequence", "normalizers": [*kept, _replacing("\n", "\n ")]}
        backend["pre_tokenizer"] = spaces
        backend["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "Fuse"}, _replacing("\n ", "\n")]}
    with saved.editing("tokenizer_config.json") as config:
        config["model_input_names"] = tokenizer.model_input_names
    return saved.load()


def _replacing(old: str, new: str) -> Values:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _changes_spaces(step: Values) -> bool:
    return step["type"] == "Strip" or (step["type"] == "Replace" and not step["content"].strip(f" {_SPACE}"))
