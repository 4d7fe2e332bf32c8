"""Records joined into a corpus. Only here are tags respelled and offsets interpreted."""

import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import chain, repeat

import numpy as np

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.corpus import Corpus, Reading, Span, Tags, compute_offsets
from leaqi_torch.corpus.options import SKIP
from leaqi_torch.corpus.readers.offsets import AnnotatedText, is_inside_word, resolve_offsets
from leaqi_torch.corpus.readers.records import Annotation, Annotations, ReaderContext, Record
from leaqi_torch.corpus.segmentation import corpus_from_texts, resplit, write_span_tags

MAX_TAGS = 10_000
_MAX_DASHES_WITHOUT_O = 20
_TAG_ADVICE = (
    f"Write O outside spans, a tag such as B-PER inside, or {SKIP} for an unlabelled word."
)


def assemble_corpus(records: list[Record], context: ReaderContext) -> Corpus:
    corpus = _join_records(records, context)
    gold, scheme = _attach_labels(corpus, records, "label", None, context)
    hinted, hint_scheme = _attach_labels(corpus, records, "heuristic", scheme, context)
    names = context.get_tag_names("label") if gold.tags else ()
    is_found = {"text": True, "labels": gold.tags, "heuristic": hinted.tags}
    reading = Reading(
        source=context.source,
        format=context.format,
        columns=context.columns,
        scheme=scheme or hint_scheme,
        declared_labels=tuple(
            sorted(names if scheme == "plain" else schemes.extract_labels(names))
        ),
        adjustments=dict(+context.adjustments),
        splitter=corpus.reading.splitter,
        origins={role: origin for role, origin in context.origins.items() if is_found[role]},
        features=context.features,
    )
    fields = [record.fields or {} for record in records]
    corpus = replace(
        hinted if context.reads_predictions and hinted.tags else gold,
        heuristic_tags=hinted.tags,
        fields=fields if any(fields) else None,
        reading=reading,
    )
    return resplit(corpus, splitter) if (splitter := context.options.splitter) else corpus


def _join_records(records: list[Record], context: ReaderContext) -> Corpus:
    splitter = context.options.splitter
    if all(record.words is None for record in records):
        return corpus_from_texts([record.text for record in records], splitter)
    for record in records:
        if record.words is None:
            part = corpus_from_texts(record.text or "", splitter)
            record.words, record.offsets = part.words, part.char_offsets.ravel().tolist()
            record.sentence_ends = part.sentence_offsets[1:].tolist()
            record.sentences_are_guessed = True
    words = list(chain.from_iterable(record.words or () for record in records))
    if not unicodedata.is_normalized("NFC", " ".join(set(words))):
        given, words = words, [unicodedata.normalize("NFC", word) for word in words]
        context.adjustments["words whose accents were composed"] += sum(
            map(str.__ne__, given, words)
        )
    origins = compute_offsets(len(record.words or ()) for record in records).tolist()
    ends = (o + end for o, r in zip(origins, records, strict=False) for end in r.sentence_ends)
    corpus = Corpus(
        words=words,
        sentence_offsets=np.array([0, *ends], dtype=np.int64),
        record_offsets=compute_offsets(len(record.sentence_ends) for record in records),
        sentences_are_guessed=any(record.sentences_are_guessed for record in records),
    )
    has_text = [record.text is not None for record in records]
    if not any(has_text):
        return corpus
    offsets = np.fromiter(chain.from_iterable(record.offsets for record in records), np.int64)
    corpus.char_offsets[np.repeat(has_text, np.diff(origins))] = offsets.reshape(-1, 2)
    texts = [record.text or joined for record, joined in zip(records, corpus.texts, strict=True)]
    return replace(corpus, raw_texts=texts, raw_offsets=corpus.char_offsets)


def _attach_labels(
    corpus: Corpus, records: list[Record], role: str, scheme: str | None, context: ReaderContext
) -> tuple[Corpus, str | None]:
    """Return ``corpus`` with the gold or the heuristic labels as its tags, and their scheme."""
    columns = [record.labels if role == "label" else record.heuristic for record in records]
    if not any(column is not None for column in columns):
        return corpus, None
    bounds, tags = corpus.record_word_offsets.tolist(), Tags()
    annotated: dict[int, AnnotatedText] = {}
    for i, labels in enumerate(columns):
        if isinstance(labels, Annotations):
            words = corpus.char_offsets[bounds[i] : bounds[i + 1]] if records[i].words else None
            if labels.spans:
                annotated[i] = AnnotatedText(records[i].text, words, labels)  # type: ignore[arg-type]
            labels, scheme = labels.outside, scheme or "offsets"
        is_uniform = labels is None or isinstance(labels, str)
        tags += repeat(labels, bounds[i + 1] - bounds[i]) if is_uniform else labels  # type: ignore[arg-type]
    tags, scheme = _convert_tags(tags, corpus, records, role, scheme, context)
    if not (annotated or any(tags) or (scheme and role == "heuristic")):
        return corpus, None
    if not annotated:
        return replace(corpus, tags=tags), scheme
    spans: list[list[Span]] = [[] for _ in records]
    labels_seen = {span.label for item in annotated.values() for span in item.annotations.spans}
    are_tags = schemes.are_token_labels(labels_seen)
    for i, offsets in zip(annotated, resolve_offsets([*annotated.values()], context), strict=True):
        pieces = zip(annotated[i].annotations.spans, offsets, strict=True)
        spans[i] = _build_spans(corpus.texts[i], [*pieces], any(labels_seen), are_tags, context)
    gold_spans = replace(corpus, tags=tags).gold_spans
    omitted = write_span_tags(tags, corpus, spans)
    context.adjustments["spans that share a word with another, kept as spans only"] += len(omitted)
    is_aligned = np.isin(corpus.join_spans(spans), corpus.joined_offsets).all(axis=1)
    context.adjustments["spans that start or end inside a word"] += int((~is_aligned).sum())
    if not any(tags):
        return corpus, None
    return corpus.with_gold(tags, [a or b for a, b in zip(spans, gold_spans, strict=True)]), scheme


def _build_spans(
    text: str,
    pieces: list[tuple[Annotation, tuple[int, int]]],
    has_labels: bool,
    are_tags: bool,
    context: ReaderContext,
) -> list[Span]:
    """Trim white space, and merge the adjacent pieces of one annotation."""
    spans: list[Span] = []
    for annotation, (start, end) in pieces:
        label, continues = unicodedata.normalize("NFC", annotation.label), annotation.continues
        quote = text[start:end]
        start, end = end - len(quote.lstrip()), start + len(quote.rstrip())
        if are_tags:  # the tokens of a transformers pipeline, some of which are sub-words
            part, label = schemes.parse_tag(label)
            continues = part in "IEL" or bool(is_inside_word(text, start))
        previous = spans[-1] if spans and continues and spans[-1].label == label else None
        if start >= end or (has_labels and not label):
            context.adjustments["spans without text or a label, left out"] += 1
        elif previous and previous.start <= start and not text[previous.end : start].strip():
            end = max(end, previous.end)
            spans[-1] = previous._replace(end=end, text=text[previous.start : end])
        else:
            if annotation.continues:
                context.adjustments["discontinuous spans, read as one span a piece"] += 1
            spans.append(Span(start, end, label or "ENTITY", text[start:end], annotation.score))
    return sorted({span[:3]: span for span in spans}.values())


def _convert_tags(
    tags: Tags,
    corpus: Corpus,
    records: list[Record],
    role: str,
    scheme: str | None,
    context: ReaderContext,
) -> tuple[Tags, str | None]:
    """Return the tags as BIO or plain, and ``scheme`` or else the scheme that they are in."""

    def make_error(tag: str | None, message: str) -> Exception:
        position = tags.index(next(key for key, value in meanings.items() if value == tag))
        record = int(corpus.find_records(np.array(position)))
        lines = records[record].lines[: position - corpus.record_word_offsets[record] + 1]
        return context.make_error(lines[-1] if lines else 1, message)

    is_gold, frequencies = role == "label", Counter(tags)
    no_tags = (SKIP, "-1", "-100", None if is_gold else context.options.abstain)
    meanings = {tag: tag and unicodedata.normalize("NFC", tag.strip()) for tag in frequencies}
    meanings = {tag: None if name in no_tags else name for tag, name in meanings.items()}
    if len(meanings) > MAX_TAGS:
        message = f"over {MAX_TAGS:,} different tags. Choose another column with --label-column."
        raise make_error([*meanings.values()][-1], message)
    if "" in meanings.values():
        raise make_error("", f"a tag is empty. {_TAG_ADVICE}")
    if all(name is None or name.isdecimal() for name in meanings.values()):
        names = enumerate(context.get_tag_names(role))
        table = {None: None} | {str(i): None if name in no_tags else name for i, name in names}
        for number in sorted(set(meanings.values()) - set(table), key=str, reverse=True):
            advice = "List all the names in order, as in --label-names O,B-PER,I-PER."
            raise make_error(number, f"the tag {number} is a number without a name. {advice}")
        meanings = {tag: table[number] for tag, number in meanings.items()}
    counts: Counter[str] = Counter()
    for tag, name in meanings.items():
        counts.update({name: frequencies[tag]} if name else {})
    dash_count = counts.pop("-", 0)  # spaCy's missing tag, or the plain tag of a dash
    if not counts and is_gold:
        return [None] * len(tags), scheme
    if scheme == "plain" or not (scheme or schemes.are_span_tags(counts)):
        return list(map(meanings.get, tags)), "plain"
    zero_count = 0 if "O" in counts else sum(counts.pop(tag, 0) for tag in schemes.O_VARIANTS)
    dash_may_be_o = dash_count > _MAX_DASHES_WITHOUT_O and not zero_count and "O" not in counts
    if is_gold and (stray := "-" if dash_may_be_o else schemes.find_stray_tag(counts)):
        raise make_error(stray, f"the tag {stray!r} does not fit the others. {_TAG_ADVICE}")
    aliases: dict[str | None, str | None] = {"-": None, **dict.fromkeys(schemes.O_VARIANTS, "O")}
    meanings = {tag: aliases.get(name, name) for tag, name in meanings.items()}
    converted = schemes.to_bio(list(map(meanings.get, tags)), corpus.sequence_offsets)
    context.adjustments["tags 0 and o, read as O"] += zero_count * is_gold
    context.adjustments["spans that began with an inside tag"] += converted.repair_count * is_gold
    return converted.tags, scheme or converted.scheme
