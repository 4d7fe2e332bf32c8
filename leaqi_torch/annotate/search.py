"""What the page looks up: mentions, similar phrases, context, earlier answers and predictions."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, groupby, islice, pairwise

import numpy as np

from leaqi_torch.annotate import cards
from leaqi_torch.annotate.cards import Json, Mark, Via, find_reserved, get_offsets
from leaqi_torch.annotate.page_expert import PageExpert
from leaqi_torch.annotate.suggestions import Floats, Offer
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.corpus.excerpts import get_sentence_range, get_text
from leaqi_torch.session import Session
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import Kind
from leaqi_torch.storage.labelled_text import find_saved_spans

MAX_ROW_COUNT = 2000
"""Of a list, and of the mentions that one step labels."""
_MIN_SIMILARITY_RATIO = 0.7
"""A neighbour joins a similar word if it has this share of that word's similarity."""
_MAX_NEIGHBOUR_COUNT, _MENTION_CONTEXT_SIZE, _CONTEXT_SIZE = 3, 8, 150  # words on each side


def list_mentions(expert: PageExpert, phrase: str, limit: int) -> Json:
    session, mentions = expert.session, find_mentions(expert.session, phrase)
    return {
        "items": [_build_mention_view(session.index, m) for m in mentions[:MAX_ROW_COUNT][:limit]],
        "count": len(mentions),
        "unlabelledCount": len(find_mentions(session, phrase, is_unlabelled=True)),
        "maxCount": MAX_ROW_COUNT,
    }


def find_mentions(session: Session, phrase: str, is_unlabelled: bool = False) -> list[range]:
    """Return them in order, except in the check. Case counts only if ``phrase`` has a capital."""
    phrase, kept = unicodedata.normalize("NFC", phrase), list[range]()
    splits = session.splitter.split(phrase)[0], phrase.split(), re.findall(r"\w+|\S", phrase)
    matches = (match for words in set(map(tuple, splits)) for match in _match_words(session, words))
    for words in sorted(matches, key=lambda words: (words.start, words.stop)):
        if not kept or kept[-1].stop <= words.start:
            kept.append(words)
    tags = session.index.labels.tags
    return [words for words in kept if not is_unlabelled or (tags[words] == NO_TAG).all()]


def _match_words(session: Session, words: tuple[str, ...]) -> Iterator[range]:
    corpus, (type_ids, types), size = session.corpus, session.word_types, len(words)
    starts = np.arange(len(corpus) - size + 1 if words else 0)
    for shift, word in enumerate(words):
        starts = starts[types[starts + shift] == type_ids.get(word.casefold(), -1)]
    starts = starts[corpus.find_sentences(starts) == corpus.find_sentences(starts + size - 1)]
    ignores_case = all(word == word.lower() for word in words)
    for start in starts[~find_reserved(session.index, starts)].tolist():
        if ignores_case or tuple(corpus.words[start : start + size]) == words:
            yield range(start, start + size)


def list_similar(expert: PageExpert, phrase: str, limit: int) -> Json:
    """Return one unlabelled mention of each other phrase, the most similar first."""
    if not ((offer := expert.offer) and phrase.strip()):
        return {"items": []}
    index, embeddings, positions = offer.session.index, offer.embeddings, offer.excerpt.positions
    mentions = [position for words in find_mentions(offer.session, phrase) for position in words]
    examples, types = offer.excerpt.find(np.array(mentions, np.int64)), embeddings.types
    examples = examples[examples >= 0]
    is_allowed = (index.labels.tags[positions] == NO_TAG) & ~find_reserved(index, positions)
    is_in_span = (index.labels.training_tags[positions] > 0) & offer.task.tagset.spans
    is_new = ~np.isin(types, np.append(types[examples], types[is_in_span]))
    query, seen = embeddings.embed_query(examples, phrase), dict[tuple[int, ...], Json]()
    for row in embeddings.iterate_nearest(query, is_allowed & is_new):
        rows = _extend_to_phrase(offer, row, query, is_allowed)
        words = range(positions[rows[0]], positions[rows[-1]] + 1)
        if is_allowed[rows].all():
            seen.setdefault(tuple(types[rows]), _build_mention_view(index, words))
        if len(seen) >= min(limit, MAX_ROW_COUNT // 10):
            break
    return {"items": list(seen.values())}


def _extend_to_phrase(offer: Offer, row: int, query: Floats, is_allowed: np.ndarray) -> range:
    """Return the predicted span at ``row``, or else the run of words that resemble ``query``."""
    task, rows = offer.task, get_sentence_range(offer.task.corpus, row)
    tags, _ = task.predict_tags(offer.policy, None, task.corpus.find_sentences(np.array([row])))
    for start, end, _ in task.tagset.find_spans(tags, np.array([0])).tolist():
        if row in rows[start:end]:
            return rows[start:end]
    similarity, offset = offer.embeddings.get_vectors(np.array(rows)) @ query, row - rows.start
    joins = is_allowed[rows] & (similarity > _MIN_SIMILARITY_RATIO * similarity[offset])
    joins &= abs(np.array(rows) - row) <= _MAX_NEIGHBOUR_COUNT
    before, after = (int(np.cumprod(s).sum()) for s in (joins[:offset][::-1], joins[offset + 1 :]))
    return range(row - before, row + 1 + after)


def _build_mention_view(index: AnnotationIndex, words: range) -> Json:
    corpus, labels, size = index.corpus, index.labels, _MENTION_CONTEXT_SIZE
    sentence, text = get_sentence_range(corpus, words.start), get_text(corpus, words)
    before = range(max(sentence.start, words.start - size), words.stop)
    after = range(words.start, min(sentence.stop, words.stop + size))
    tags = filter(None, labels.tagset.names(labels.get_tags(words)))
    return dict(zip(("start", "end"), get_offsets(corpus, words), strict=True)) | {
        "before": get_text(corpus, before).removesuffix(text),
        "text": text,
        "after": get_text(corpus, after).removeprefix(text),
        "labels": ", ".join(sorted({labels.schema.get_label(tag) or "no label" for tag in tags})),
    }


def build_context_view(expert: PageExpert, start: int, end: int) -> Json:
    """Return the text around a range, with an empty line between records."""
    corpus, pool = expert.session.corpus, expert.session.data.pool
    words = cards.find_words(corpus, start, end)
    if pool and words.stop <= len(positions := pool.find_in_source(corpus, pool.source)):
        corpus, words = pool.source, range(positions[words[0]], positions[words[-1]] + 1)
    bounds, record = corpus.record_word_offsets, cards.get_record_range(corpus, words.start)

    def join_records(start: int, stop: int) -> str:
        cuts = np.unique([start, *bounds[(start < bounds) & (bounds < stop)], stop]).tolist()
        return "\n\n".join(get_text(corpus, range(a, b)) for a, b in pairwise(cuts))

    before = join_records(max(0, words.start - _CONTEXT_SIZE), words.start)
    after = join_records(words.stop, min(len(corpus), words.stop + _CONTEXT_SIZE))
    number = bounds.searchsorted(words.start, "right")
    return {
        "before": before + "\n\n" * bool(before and words.start == record.start),
        "after": "\n" * bool(after and words.stop == record.stop) + after,
        "record": f"Record {number:,} of {corpus.record_count:,}",
    }


def tag_text(expert: PageExpert, text: str) -> Json:
    if (offer := expert.offer) is None:
        return {"message": "The model is not ready yet."}
    return {"spans": [span._asdict() for span in offer.tagger(text).spans]}


def list_history(expert: PageExpert, search: str, limit: int) -> Json:
    rows = _iterate_history(expert.index, search.strip().casefold())
    items = list(islice(rows, min(max(1, limit), MAX_ROW_COUNT)))
    return {"items": items, "hasMore": bool(next(rows, None))}


def _iterate_history(index: AnnotationIndex, search: str) -> Iterator[Json]:
    """Yield a row per entry, newest first, with its current label. A revision changes the row of
    its sentence. ``search`` is part of a text, the start of a label, or an author's name."""
    corpus, origins = index.corpus, index.store.read_origins()
    annotations = [a for a in index.annotations if a.entry and a.record in index.records]
    positions = np.array([words.start for words in index.locate(annotations)], np.int64)
    located = zip(annotations, positions, corpus.find_sentences(positions).tolist(), strict=True)
    entries, listed, shown = [], set[int](), set[int]()
    for entry, group in groupby(located, lambda row: row[0].entry):
        rows = sorted(group, key=lambda row: (row[0].kind is Kind.VOLUNTEERED, not row[0].label_id))
        sentences = dict.fromkeys(row[2] for row in rows)
        if origins.get(entry) not in (Via.CORRECTION, Via.REVIEW) or listed.isdisjoint(sentences):
            entries.append((*rows[0][:2], sentences))
        listed.update(sentences)
    for first, position, sentences in reversed(entries):
        ranges = (range(*corpus.sentence_offsets[s : s + 2]) for s in sentences)
        spans = map(Mark._make, find_saved_spans(index, words := next(ranges)))
        start, end, _ = cards.decode_marks(index, [first])[0]
        lead = next((m for m in spans if m.start < end and start < m.end), Mark(start, end))
        caption = lead.label or ("skipped" if index.labels.tags[position] < 0 else "no label")
        if first.kind is Kind.CHECK or origins.get(first.entry) == Via.SENTENCE:
            lead = Mark(*get_offsets(corpus, words))
            caption = "check" if first.kind is Kind.CHECK else "sentence"
        author = first.author if first.author != cards.ANONYMOUS_AUTHOR else None
        is_by_author = f" {search} " in f" {author or ''} ".casefold()
        others = (Mark(*s) for r in chain([words], ranges) for s in find_saved_spans(index, r))
        for mark in chain([lead], others):
            text, name = cards.quote_range(corpus, *mark[:2]), mark.label or caption
            if is_by_author or search in text.casefold() or name.casefold().startswith(search):
                if mark.start not in shown or not search:
                    yield mark._asdict() | {"text": text, "caption": name, "author": author}
                shown.add(mark.start)
                break
