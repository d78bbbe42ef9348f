"""Whisper's code for a language, and whose token to borrow for one that it lacks."""

import re
from collections.abc import Collection

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ..config.checks import did_you_mean

# Where Whisper's code is not the standard one.
_OWN_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "cmn": "zh"}
# For each of Whisper's languages, some that it lacks and that are close to it in kin or in spelling.
_RELATIVES = {
    "am": "ti tig",
    "ar": "ary arz aeb apc",
    "bn": "mni rkt syl",
    "ca": "an",
    "cy": "ga gd gv kw",
    "de": "gsw bar nds",
    "es": "ast eo ia lad gn quy qu",
    "fa": "ckb bal",
    "fi": "se vot",
    "hi": "bho mai awa mag doi or",
    "it": "sc scn nap vec lij fur lmo rm co",
    "kk": "ky kaa",
    "lv": "ltg",
    "nl": "fy li",
    "pl": "hsb dsb szl csb",
    "sw": "rw rn lg zu xh nso tn st ts ss ve nr ny ki kam",
    "tr": "ku kmr zza crh gag",
    "tt": "cv sah",
    "ur": "skr hno",
    "uz": "ug",
    "zh": "yue nan hak wuu",
}


def language_code(name: str) -> str:
    """From "French", "fr", "fra", "fr-CA" or "<|fr|>"."""
    plain = name.strip().strip("<|>").lower()
    code = TO_LANGUAGE_CODE.get(plain) or re.split("[-_]", plain)[0]
    if code in LANGUAGES or not re.fullmatch("[a-z]{2,3}", code):
        return code
    from langcodes import standardize_tag

    code = standardize_tag(code, macro=True).partition("-")[0]
    return _OWN_CODES.get(code, code)


def _standard_code(name: str) -> str | None:
    """``None`` if it is no language's code or name."""
    import langcodes

    if len(name) <= 3:
        return name if langcodes.tag_is_valid(name) else None
    try:
        found = langcodes.find(name)
    except LookupError:
        return None
    # It also finds a name that merely begins alike.
    return found.language if found.language_name().lower() == name else None


def _lender(code: str, known: Collection[str]) -> str:
    """A relative, or else the main language of its country or of its script."""
    from langcodes import Language

    likely = Language.get(code).maximize()
    relatives = [lender for lender, borrowers in _RELATIVES.items() if code in borrowers.split()]
    places = (Language.make(script=likely.script, territory=likely.territory), Language.make(script=likely.script))
    candidates = [*relatives, *(place.maximize().language for place in places)]
    return next((own for own in candidates if own and own in known), "en")


def advice_for(name: str, known: Collection[str]) -> str:
    """For a language that is not among ``known``, a model's codes."""
    code = _standard_code(language_code(name))
    typo = "" if code else did_you_mean(language_code(name), TO_LANGUAGE_CODE)
    if typo:
        return typo.strip()
    lender = "en" if code is None else _lender(code, known)
    return (
        f"Borrow the token of the closest language that it has, such as {LANGUAGES[lender].title()}: set `language: "
        f"{lender}`, and no language_column. That holds for all rows, and training teaches the token your language."
    )
