"""Binding rules: matches in exact character offsets, which override the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address
from typing import Any

import numpy as np
import regex

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, Span, Tags, TagSet
from leaqi_torch.corpus.segmentation import split_at_spans, write_span_tags
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import Heuristic
from leaqi_torch.heuristics.patterns import Regexes, compile_regex, remove_overlaps

Offsets = Iterator[tuple[int, int]]

# These patterns only find candidates, which libraries validate. A letter of a script whose words
# or particles attach without a space is a boundary.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}ー]"
_WORD = rf"[\w--{_UNSPACED}]"
_EMAIL = rf"{_WORD}++(?:(?:\.|[%+'-]+){_WORD}++){{0,15}}@(?!\dx\.)(?:[{_WORD}-]++\.){{1,9}}"
_EMAIL += rf"[\p{{L}}&&{_WORD}]{{2,}}"
_URL = r"(?i:(?:https?|ftp)://|www\.)"
_URL += rf"(?:[^\s<>\"\u3000-\u303f\uff00-\uffef{_UNSPACED}]|(?<=[/=#]){_UNSPACED}++){{1,4000}}"
_IPV4 = r"(?<!\d\.|(?i:version) )\d{1,3}(?:\.\d{1,3}){3}"
_IPV6 = r"(?<!:)(?i:(?:(?:[23][\da-f]|f[cd])[\da-f]{2}|fe80|ff0\d)(?::[\da-f]{0,4}){2,7}(?<!\w:)"
_IPV6 += r"|::ffff:[\d.]{6,14}\d|(?<!\[)::1)"
_IBAN = r"[A-Za-z]{2}\d\d(?:\p{Zs}?[A-Za-z\d]{4}){2,7}(?:\p{Zs}?[A-Za-z\d]{1,3})?"
_CARD = r"(?<!\+|\d[.-])\d{4}(?:\d{8,15}|([\p{Zs}-])\d{4,6}\1\d{4,5}(?:\1\d{1,4}){0,2})"
# Issuer ranges and lengths: the Luhn checksum alone accepts a tenth of all numbers, and every IMEI.
_CARD_DIGITS = r"(2[2-7]|[3-6]\d)\d{14}(\d{3})?|(3[47]\d\d|1800|2131)\d{11}|3[0689]\d{12}|4\d{12}"
_CARD_DIGITS += r"|(5[0678]|6[37])\d{10}"
_PHONE = r"(?:\+(?!\d+\.\d++(?!\.\d))\d(?:[\p{Zs}.-]?(?:\(\d{1,4}\)|\d)){7,15}"
_PHONE += r"|(?<!\d[.-])(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})"
_PHONE += r"(?: ?(?:x|ext\.? ?)\d{1,5})?"


def _find_valid(pattern: str, is_valid: Callable[[str], object], text: str) -> Offsets:
    """Each candidate's longest valid prefix of whole groups. ``is_valid`` may raise ValueError."""
    delimited = rf"(?V1)(?<!{_WORD})(?:{pattern})(?!{_WORD}|\.\d)"
    for match in regex.finditer(delimited, text, overlapped=True):
        for boundary in regex.finditer(r"(?r)\s|$", match[0]):
            with suppress(ValueError):
                if is_valid(match[0][: boundary.start()]):
                    yield match.start(), match.start() + boundary.start()
                    break


def _is_email(candidate: str) -> bool:
    """With a suffix, because the library rejects private domains such as .local."""
    from email_validator import validate_email

    return bool(validate_email(f"{candidate}.org", check_deliverability=False))


def _is_card_number(candidate: str) -> bool:
    from stdnum import luhn

    digits = regex.sub(r"\D", "", candidate)
    return bool(regex.fullmatch(_CARD_DIGITS, digits)) and luhn.is_valid(digits)


def _is_iban(candidate: str) -> bool:
    from stdnum import iban

    return iban.is_valid(candidate, check_country=False)


@cache
def _get_linkifier() -> Any:
    from linkify_it import LinkifyIt

    return LinkifyIt({"url_auth": True})


def _find_urls(text: str) -> Offsets:
    end = 0
    while match := regex.search(rf"(?V1)(?<![{_WORD}@]){_URL}", text, pos=end):
        scheme, end = "http://" if match[0][0] in "wW" else "", match.end()
        if link := _get_linkifier().match_at_start(scheme + match[0]):
            yield match.start(), (end := match.start() + link.last_index - len(scheme))


def _is_phone_number(candidate: str) -> bool:
    """The length suffices, since number ranges change, unless these are just three integers."""
    import phonenumbers as library

    with suppress(library.NumberParseException):
        number = library.parse(candidate, "US")
        if candidate.replace(" ", "").isdigit():
            return library.is_valid_number(number)
        result = library.is_possible_number_with_reason(number)
        return result == library.ValidationResult.IS_POSSIBLE
    return False


def _find_national_numbers(regions: list[str], text: str) -> Offsets:
    from phonenumbers import Leniency, PhoneNumberMatcher

    yield from _BUILTIN_FINDERS["phone"](text)
    for region in regions:
        for match in PhoneNumberMatcher(text, region, Leniency.STRICT_GROUPING, len(text)):
            if not regex.fullmatch(r"\+?\d+\.\d+", match.raw_string):
                yield match.start, match.end


_BUILTIN_FINDERS: dict[str, Callable[[str], Offsets]] = {
    "email": partial(_find_valid, _EMAIL, _is_email),
    "url": _find_urls,
    "ip": partial(_find_valid, f"{_IPV4}|{_IPV6}", ip_address),
    "phone": partial(_find_valid, _PHONE, _is_phone_number),
    "card": partial(_find_valid, _CARD, _is_card_number),
    "iban": partial(_find_valid, _IBAN, _is_iban),
}


def _compile_rule(pattern: str) -> Callable[[str], Offsets]:
    if not (isinstance(pattern, str) and pattern.startswith("builtin:")):
        return compile_regex(pattern)
    name, _, argument = pattern.removeprefix("builtin:").partition(":")
    if name in _BUILTIN_FINDERS and not argument:
        return _BUILTIN_FINDERS[name]
    from phonenumbers import SUPPORTED_REGIONS

    if name == "phone" and SUPPORTED_REGIONS.issuperset(regions := argument.upper().split(",")):
        return partial(_find_national_numbers, regions)
    raise LeaqiError(
        f"Unknown built-in rule {pattern}. Choose one of {', '.join(_BUILTIN_FINDERS)}; phone "
        "takes ISO country codes, as in builtin:phone:GB,DE."
    )


class BindingRules(Regexes):
    """``(pattern, label)`` rules whose matches always win, also within words.

    A pattern is a regular expression, or ``builtin:`` followed by ``email``, ``url``, ``ip``,
    ``card``, ``iban`` or ``phone``, which finds international and North American formats.
    ``phone:GB,DE`` adds the national formats of those countries.
    """

    name = "the binding rules"
    _compile = staticmethod(_compile_rule)

    def find_spans(self, texts: Iterable[str]) -> list[list[Span]]:
        """Each text's disjoint matches, in order. The longest wins, then the leftmost."""
        pairs = ((text, remove_overlaps(self._find_matches(text))) for text in texts)
        return [[Span(*m, text[m[0] : m[1]], 1.0) for m in matches] for text, matches in pairs]

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        """Tag the words that a match overlaps, and abstain on all others."""
        return _tag_spans(self.find_spans(corpus.texts), corpus, tagset)


def apply_rules(
    heuristics: Sequence[Heuristic], corpus: Corpus, tagset: TagSet
) -> tuple[Corpus, Ints]:
    """Apply the `BindingRules` among ``heuristics`` whose labels are in ``tagset``.

    Returns the corpus with word boundaries at the matches, and the tag id that the rules fix for
    each of its words, which is ``NO_TAG`` outside the matches.
    """
    rules = [rule for h in heuristics if isinstance(h, BindingRules) for rule in h._rules]
    if not (rules := [rule for rule in rules if rule[1] in tagset.labels]):
        return corpus, np.full(len(corpus), NO_TAG)
    spans = BindingRules(rules).find_spans(corpus.texts)
    corpus = split_at_spans(corpus, spans)
    return corpus, tagset.ids(_tag_spans(spans, corpus, tagset))


def _tag_spans(spans: list[list[Span]], corpus: Corpus, tagset: TagSet) -> Tags:
    tags: Tags = [None] * len(corpus)
    write_span_tags(tags, corpus, spans)
    return tags if tagset.spans else [tag and tag[2:] for tag in tags]
