"""Raw text to words, following the conventions of a training corpus and its annotated spans."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, batched
from typing import Any, Self

import regex

from leaqi_torch.errors import LeaqiError

# Scripts without spaces are cut into characters, so that a span can start and end anywhere.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}\u00ad\u200c\u200d]--[{_UNSPACED}]]"
_MARK = r"[[\p{P}\p{S}]&&[\x21-\u2027]]"
_CLITICS = ("'s", "n't", "'re", "'ve", "'ll", "'d", "'m")
_TITLES = ("Dr.", "Jr.", "Mr.", "Mrs.", "Ms.", "Prof.", "Sr.", "St.")
_ABBREVIATIONS = (*_TITLES, "Co.", "Corp.", "Fig.", "Inc.", "Ltd.", "Mt.", "vs.")
_MAX_ABBREVIATIONS = 300
_INITIALS = r"(?:\p{L}\.){2,8}+"
_URL = r"""https?://[^\s<>"]*[\w/=]"""
_ASCII_URL = r"https?://[-A-Za-z0-9._~:/?#@!$&*+=%]*[A-Za-z0-9_/=]"
SENTENCE_OPENERS = (
    "The|This|That|These|Those|There|An?|It|Its|I|We|Our|You|He|His|She|Her|They|Their|In|On|At|"
    "To|For|From|With|By|As|Of|If|But|And|So|When|While|After|However|Although|Thus|Here|All|Both"
)
_NAME_INITIAL = rf"(?<![\w'’/°&.-])\p{{Lu}}\.(?= (?!(?:{SENTENCE_OPENERS})(?![\w.]))\p{{Lu}})"
_SYLLABLE = r"[\u1100-\u115f\uac00-\ud7a3]"
_CUT_RULES = {
    "digit-letter": r"(?<=\p{N})(?=\p{L})",
    "hangul": rf"(?={_SYLLABLE})|(?<=\p{{Hangul}})(?![\p{{Hangul}}\p{{M}}])",
    "letter-digit": r"(?<=\p{L}\p{M}*)(?=\p{N})",
    "fraction": r"(?<=\d)(?=\p{No})",
    "lower-upper": r"(?<=\p{Ll}\p{M}*)(?=\p{Lu})",
    "script": r"(?<=\p{LC})(?=\p{Lo})|(?<=\p{Lo}\p{M}*)(?=\p{LC})",
    "proclitic": r"(?<=^(?:[وفبلك]\p{M}*|[وف]\p{M}*[بلك]\p{M}*|[ובלמשהכ]{1,2}))(?=\p{L}.)",
    "final-period": r"(?=\.$)",
    "number-punctuation": r"(?<=\d)(?=\p{P}\d)|(?<=\d\p{P})(?=\d)",
    "punctuation": r"(?=[\p{P}\p{S}])|(?<=[\p{P}\p{S}])(?!\p{M})",
    "unspaced": rf"(?!\p{{M}})(?:(?=[{_UNSPACED}])|(?<=[{_UNSPACED}]))",
    "character": r"(?![\p{M}\u1160-\u11ff])",
}
"""Zero-width patterns for boundaries inside a word. The first one that matches is learned."""
_SEGMENTATION_SIGNS = {
    "unspaced": rf"^[{_UNSPACED}]\p{{M}}*+.",
    "hangul": r"^[을를은는]$",
    "proclitic": r"^[وبلובלה]$",
}
"""Words that show that a segmenter divided a corpus. Raw text cannot be divided in the same way,
so the rule cuts both more finely."""
_MAX_AFFIX_LENGTH = 8
_VERSION_2_DEFAULTS = {"name_initials": False, "ascii_urls": False}


@dataclass(frozen=True, kw_only=True)
class WordSplitter:
    """Which punctuation stays in a word, and where words are then cut further."""

    joiners: str = ""
    """Marks that stay between two letters, like the hyphen of ``all-rounder``."""
    number_joiners: str = ",.:"
    """Marks that stay between two digits: ``5.975,74``."""
    prefixes: str = ""
    """Marks that stay at the front of a word: ``@nora``."""
    runs: str = "-."
    """Marks that stay together when repeated: ``...``."""
    clitics: tuple[str, ...] = _CLITICS
    """Endings that are a word of their own, in either case and with either apostrophe."""
    abbreviations: tuple[str, ...] = _ABBREVIATIONS
    """Words that keep their last mark: ``Mr.``, ``l'``."""
    initials: bool = True
    """Whether ``U.S.`` is one word."""
    name_initials: bool = True
    """Whether the ``K.`` of ``Ana K. Orr`` is one word."""
    urls: bool = True
    ascii_urls: bool = True
    """Whether a URL ends at a comma, a bracket or a non-ASCII character."""
    spaces: bool = False
    """Whether a space between two words is a word, as in some character-level corpora."""
    cut_rules: tuple[str, ...] = ()
    """The names of general rules that cut inside words, such as ``digit-letter``."""
    affix_cuts: tuple[tuple[str, str], ...] = ()
    """The characters before and after a cut inside a word. A space stands for the word's edge."""

    @classmethod
    def fit(cls, corpus: Any) -> "WordSplitter":
        """Return the splitter that made the `Corpus`, or else one that imitates its words."""
        if corpus.reading.splitter is not None:
            return corpus.reading.splitter
        words = corpus.words
        counts = Counter(words)
        marked = Counter({word: n for word, n in counts.items() if not word.isalnum()})
        special = regex.compile(rf"{_URL}|{_INITIALS}|(?i:n['’]t)")
        ordinary = Counter({word: n for word, n in marked.items() if not special.fullmatch(word)})

        def count_matches(pattern: str, among: Counter[str] = marked) -> Counter[str]:
            found: Counter[str] = Counter()
            find_all = regex.compile(pattern, regex.V1).findall
            for word, count in among.items():
                found.update(dict.fromkeys(find_all(word), count))
            return Counter({match: n for match, n in found.items() if n > len(words) / 50_000})

        def find_marks(pattern: str, among: Counter[str] = marked) -> str:
            return "".join(sorted(count_matches(pattern, among)))

        # The default abbreviations and initials hold unless the corpus splits their periods off.
        detached = Counter(
            f"{words[i - 1]}."
            for i in {*range(1, len(words) - 1)}.difference(corpus.sentence_offsets - 1)
            if words[i] == "."
        )
        frequent = count_matches(r"^\p{L}{1,8}[.'’]$").most_common(_MAX_ABBREVIATIONS)
        abbreviations = {word for word, count in frequent if count > counts[word[:-1]] / 2}
        abbreviations.update(word for word in _ABBREVIATIONS if counts[word] >= detached[word])
        attached, split = (count_matches(r"^\p{Lu}\.$", n).total() for n in (marked, detached))
        clitics = {word.lower().replace("’", "'") for word in marked} & set(_CLITICS)
        by_character = 100 * count_matches(r"^\X(?=\X)", counts).total() < len(words) > 50
        signs = {rule: count_matches(sign, counts) for rule, sign in _SEGMENTATION_SIGNS.items()}
        rules = [rule for rule, found in signs.items() if found.total() > len(words) / 100]
        return cls(
            joiners=find_marks(rf"(?<=\p{{L}}){_MARK}(?=\p{{L}})", ordinary),
            number_joiners=find_marks(rf"(?<=\d){_MARK}(?=\d)", ordinary),
            prefixes=find_marks(r"^[@#](?=\p{L})"),
            runs=find_marks(rf"^({_MARK})\1+$"),
            clitics=tuple(sorted(clitics)),
            abbreviations=tuple(sorted(abbreviations)),
            initials=any(regex.fullmatch(_INITIALS, word) for word in marked),
            name_initials=attached >= split,
            urls=any(regex.fullmatch(_URL, word) for word in marked),
            spaces=counts[" "] > len(words) / 50,
            cut_rules=("character",)
            if by_character
            else tuple(rules)
            if corpus.has_span_tags
            else (),
        )

    def learn_boundaries(
        self, texts: Iterable[str], spans_per_text: Iterable[Iterable[Sequence[Any]]]
    ) -> Self:
        """Return a splitter with the cuts added that put each span's ends on word boundaries.

        A span is a sequence that begins with its start and end offsets, such as a `Span`.
        """
        splitter = self
        for text, spans in zip(texts, spans_per_text, strict=True):
            is_end = {span[side]: side == 1 for span in spans for side in (0, 1)}
            for match in self.pattern.finditer(text) if is_end else ():
                for offset in filter(is_end.__contains__, range(match.start() + 1, match.end())):
                    splitter = splitter._add_cut(match[0], offset - match.start(), is_end[offset])
        return splitter

    def _add_cut(self, word: str, index: int, is_span_end: bool) -> Self:
        if index in self.find_cuts(word):
            return self
        for name, rule in _CUT_RULES.items():
            if name != "character" and regex.match(rule, word, pos=index):
                return replace(self, cut_rules=(*self.cut_rules, name))
        before = f" {word[:index]}"[-_MAX_AFFIX_LENGTH:]
        after = f"{word[index:]} "[:_MAX_AFFIX_LENGTH]
        side, affix = (1, after) if is_span_end else (0, before)
        cut = ("", after) if is_span_end else (before, "")
        # One letter would cut too many words, so it applies everywhere only when seen twice.
        is_first = all(known[side] != affix for known in self.affix_cuts)
        if is_first and len(unicodedata.normalize("NFC", affix.strip())) < 2:
            cut = (before[-3:], after[:3])
        return replace(self, affix_cuts=(*self.affix_cuts, cut))

    def list_memorised(self) -> list[str]:
        """Return the text that it has taken from training data. ``|`` marks an affix's cut."""
        learned = [word for word in self.abbreviations if word not in _ABBREVIATIONS]
        return learned + [f"{before}|{after}".strip() for before, after in self.affix_cuts]

    def without_memorised(self) -> Self:
        usual = tuple(word for word in self.abbreviations if word in _ABBREVIATIONS)
        return replace(self, abbreviations=usual, affix_cuts=())

    def to_json(self) -> dict[str, Any]:
        """Return a value for ``json.dumps``."""
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return values | {"affix_cuts": list(map(list, self.affix_cuts))}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        """Missing keys get the values with which format versions 1 and 2 split text."""
        types = {name: type(default) for name, default in asdict(cls()).items()}
        try:
            settings = {k: types[k](v) for k, v in {**_VERSION_2_DEFAULTS, **value}.items()}
            settings["affix_cuts"] = tuple((a, b) for a, b in settings.get("affix_cuts", ()))
            splitter = cls(**settings)
            splitter.split("a")  # compiles both patterns
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LeaqiError(f"The word splitter's settings are invalid: {error}") from None
        return splitter

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """Return the words, and their offsets in ``text`` as ``[start, end, start, end, ...]``."""
        pieces = self.pattern.split(text)[:-1]  # a gap, a word, a gap, and so on
        words, offsets = pieces[1::2], list(accumulate(map(len, pieces)))
        if self.cut_pattern is None:
            return words, offsets
        cuts = (
            start + i
            for word, start in zip(words, offsets[::2], strict=True)
            for i in self.find_cuts(word)
        )
        offsets = sorted([*offsets, *[*cuts] * 2])  # a cut ends one word and starts the next
        return [text[start:end] for start, end in batched(offsets, 2)], offsets

    def find_cuts(self, word: str) -> list[int]:
        """Return the indices inside ``word`` at which the learned rules and affixes cut it."""
        if self.cut_pattern is None or len(word) == 1:
            return []
        return [match.start() for match in self.cut_pattern.finditer(word)]

    @cached_property
    def cut_pattern(self) -> regex.Pattern[str] | None:
        """Matches, with zero width, wherever a match of `pattern` is cut further."""
        rules = [_CUT_RULES[name] for name in self.cut_rules]
        for before, after in self.affix_cuts:
            before, after = (regex.escape(side, literal_spaces=True) for side in (before, after))
            rules.append(f"(?<={re.sub('^ ', '^', before)})(?={re.sub(' $', '$', after)})")
        return regex.compile(f"(?!^|$){_join_alternatives(rules)}", regex.V1) if rules else None

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        """Matches each word, before any cuts."""
        clitic = _join_alternatives(regex.escape(c).replace("'", "['’]") for c in self.clitics)
        clitic = rf"(?i:{clitic})(?!{_LETTER})"
        abbreviation = _join_alternatives(map(regex.escape, self.abbreviations))
        part = rf"{_LETTER}++"
        if "n't" in self.clitics:  # backtracks over the n
            part = rf"(?>{_LETTER}+(?!(?<=[nN])['’][tT](?!{_LETTER}))|{part})"
        joiner = _join_alternatives([
            rf"(?<=\d){_join_marks(self.number_joiners)}(?=\d)",
            rf"(?!{clitic}){_join_marks(self.joiners)}(?!(?<=\d.)\d)",
        ])  # fmt: skip
        word = _join_alternatives([
            rf"{_LETTER}++(?=\s|$)",  # the fast path for most words
            (_ASCII_URL if self.ascii_urls else _URL) if self.urls else "",
            rf"{_INITIALS}(?:{joiner}{part})*+" if self.initials else "",
            _NAME_INITIAL if self.name_initials else "",
            rf"(?=\p{{L}}{{1,8}}+[.'’]){abbreviation}",
            rf"(?:(?<=[\w.])|(?=[nN])){clitic}",
            rf"(?:(?<!\w){_join_marks(self.prefixes)})?{part}(?:{joiner}{part})*+",
            *(rf"{regex.escape(mark)}{{2,}}+" for mark in self.runs),
            r"\p{Regional_Indicator}{2}",
            r"\S(?:\u200d\p{Extended_Pictographic}|[\p{M}\p{Emoji_Modifier}\u200d])*+",
        ])  # fmt: skip
        space = r"|(?<=\S) (?=\S)" if self.spaces else ""
        return regex.compile(rf"((?=\S){word}{space})", regex.V1)


def _join_alternatives(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(filter(None, patterns)) or '(?!)'})"


def _join_marks(marks: str) -> str:
    if "'" in marks or "’" in marks:
        marks += "'’"
    return _join_alternatives(map(regex.escape, sorted(set(marks))))
