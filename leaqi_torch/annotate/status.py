"""The state of the run, in words for someone who has never heard of F1."""

import shlex

import numpy as np

from leaqi_torch.active_learning.stopping import HORIZON, MIN_GAIN, Change
from leaqi_torch.annotate.cards import Json
from leaqi_torch.annotate.page_expert import PageExpert
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.metrics import MIN_CHECK_SPANS, Check, Run
from leaqi_torch.storage.annotation_store import Author, Kind

_MIN_EXAMPLE_COUNT = 3
"""With fewer of a label, a model that has converged may still know nothing of it."""
_MIN_ANSWERS = 15  # before a label without examples is pointed out
_MAX_PRECISE_WIDTH = 0.2  # of the interval of a score that is given to two digits


def build_status_view(expert: PageExpert, author: Author) -> Json:
    session, offer, run = expert.session, expert.offer, expert.run
    index, corpus, labels = session.index, session.corpus, session.index.labels
    tags, tagset, answer_count = labels.training_tags, labels.tagset, labels.query_count
    spans = tagset.find_spans(tags, corpus.sequence_offsets)
    counts = np.bincount(spans[:, 2], minlength=len(tagset.labels)).tolist()
    example_counts = dict(zip(tagset.labels, counts, strict=True))
    answered = [p for p, a in labels.answers.items() if a.kind in (Kind.ASKED, Kind.VOLUNTEERED)]
    is_complete = np.minimum.reduceat(labels.tags, corpus.sentence_offsets[:-1]) != NO_TAG
    sentence_count = is_complete[np.unique(corpus.find_sentences(np.array(answered)))].sum()
    skip_count = len({a.entry for a in labels.answers.values() if a.kind is Kind.SKIPPED})
    totals = [f"Words labelled: {len(answered):,}"] * bool(answered)
    totals += [f"whole sentences: {sentence_count:,}"] * bool(sentence_count)
    totals += [f"skipped: {skip_count:,}"] * bool(skip_count)
    # The forecast is for answers of the main kind, so it counts the earlier ones in that unit.
    unit, unit_count = "answers", answer_count
    if session.settings.answers == "sentence":
        worth = len(answered) * corpus.sentence_count // len(corpus)
        unit, unit_count = "sentences", min(answer_count, worth)
    advice = build_advice(expert.change, unit_count, unit, example_counts)
    if expert.is_exhausted:
        advice = {"text": "No questions are left. Finish to save the tagger.", "step": "finish"}
    open_count = int((~is_complete[index.check_sentences]).sum()) + session.find_reservable()[1]
    done, undone = index.store.read_undo_stacks(author)
    return {
        "phase": "finished" if run else expert.phase,
        "activity": _describe_text(expert),
        "progress": _measure_progress(expert),
        "isLearning": expert.processed is not labels,
        "isExhausted": expert.is_exhausted,
        "hasModel": offer is not None,
        "spentLabels": [name for name in offer.cards if not offer.cards[name]] if offer else [],
        "hasSpans": tagset.spans,
        "maxSentenceSize": expert.config.max_sentence_size,
        "labels": [
            {"name": name, "description": description, "exampleCount": example_counts[name]}
            for name, description in labels.schema.descriptions.items()
        ],
        "answerCount": answer_count,
        "totals": ", ".join(totals).capitalize(),
        "undo": done[-1] if done else None,
        "redo": undone[-1] if undone else None,
        "heuristic": _describe_heuristics(expert),
        "trend": describe_trend(expert.change, unit_count),
        "advice": advice,
        "quality": describe_quality(expert.check),
        "check": describe_check(expert.check, open_count, "span" if tagset.spans else "word"),
        "openCheckCount": open_count,
        "shouldFinetune": expert.should_finetune,
        "finishError": expert.finish_error,
        "summary": run and _summarize_run(expert, run),
    }


def describe_quality(check: Check) -> str:
    if check.score is None or check.low is None or check.high is None:
        return ""
    low, score, high = (round(100 * value) for value in (check.low, check.score, check.high))
    if check.high - check.low > _MAX_PRECISE_WIDTH:
        return (
            f"The model gets roughly {round(10 * check.score)} in 10 right. That is a loose "
            "estimate: more check sentences would sharpen it."
        )
    return (
        f"The model gets about {score} in 100 right, most likely between {low} and {high}. "
        "Both what it misses and what it marks wrongly count against it."
    )


def describe_check(check: Check, open_count: int, unit: str) -> str:
    """``open_count`` sentences are reserved and unlabelled, or could be reserved."""
    if check.score is not None:
        return f"From {check.sentences:,} check sentences. They train nothing."
    rate = check.spans / check.sentences if check.sentences >= 5 else MIN_CHECK_SPANS
    if check.spans + rate * open_count < MIN_CHECK_SPANS:
        return (
            f"A score takes {MIN_CHECK_SPANS} {unit}s in sentences that train nothing, and this "
            "text looks too short to spare them. Add text, or give --test."
        )
    return (
        "To find out, label some sentences in full. They only measure the model, and train "
        f"nothing. So far: {check.spans} of the {MIN_CHECK_SPANS} {unit}s needed."
    )


def describe_trend(change: Change | None, answer_count: int) -> str:
    if change is None:
        return ""
    share = round(100 * change.share)
    verdict = "It is still learning" if share else "It is too early to tell"
    verdict = "It has settled" if change.should_stop(answer_count) else verdict
    changed = f"{share} in 100" if share else "hardly any"
    latest = f"answers {change.earlier + 1:,} to {change.later:,}"
    return f"{verdict}: {latest} changed {changed} of its predictions."


def build_advice(change: Change | None, count: int, unit: str, examples: dict[str, int]) -> Json:
    """``step`` is the button to offer, and ``label`` is what to search for."""
    has_converged = change is not None and change.should_stop(count)
    minimum, lack = (_MIN_EXAMPLE_COUNT, "Too few examples") if has_converged else (1, "No example")
    if (rare := [name for name in examples if examples[name] < minimum]) and count >= _MIN_ANSWERS:
        names = ", ".join(rare[:3]) + " and others" * (len(rare) > 3)
        text = f"{lack} of {names} so far. Search for one that you know, or drop the label."
        return {"text": text, "step": "search", "label": rare[0]}
    if has_converged:
        gain = f"would probably add less than {100 * MIN_GAIN:.0f} in 100"
        return {"text": f"You can stop. Another {HORIZON:,} {unit} {gain}.", "step": "finish"}
    return {"text": "Keep answering."}


def _count_words(expert: PageExpert) -> int:
    """Including those outside the pool."""
    corpus, pool = expert.index.corpus, expert.session.data.pool
    pooled_count = int(corpus.record_word_offsets[len(pool.origins)]) if pool else 0
    return len(corpus) - pooled_count + len(pool.source if pool else ())


def _describe_text(expert: PageExpert) -> str:
    pool_size, word_count = len(expert.index.corpus), _count_words(expert)
    if 0 < expert.encoded_share < 1:
        return f"Reading the text: {expert.encoded_share:.0%} of {pool_size:,} words"
    return f"A pool of {pool_size:,} from " * (word_count > pool_size) + f"{word_count:,} words"


def _measure_progress(expert: PageExpert) -> tuple[str, float | None]:
    """Return what Finish is doing, and how much of that is done, if known."""
    state, times = expert.trainer.state, expert.step_times[-50:]
    if state.tagged_share:
        return "The tagger is saved. Labelling all of the text.", state.tagged_share
    if expert.phase != "finetuning":
        if 0 < expert.encoded_share < 1:
            return "The rest of the text has to be read first.", expert.encoded_share
        return "Saving the tagger and the labels.", None
    text = "The tagger is saved without fine-tuning, and remains if you stop."
    if len(times) < 2:
        return f"{text} Estimating the time.", None
    seconds = (state.step_count - state.step) * (times[-1] - times[0]) / (len(times) - 1)
    remaining = f"About {seconds / 60:.0f} minutes" if seconds > 90 else f"About {seconds:.0f} s"
    step = f"Step {state.step:,} of {state.step_count:,}"
    return f"{text} {step}. {remaining} left.", state.step / max(1, state.step_count)


def _describe_heuristics(expert: PageExpert) -> str:
    text, audit = "", expert.audit
    if model := expert.session.data.language_model:
        counts = f"{expert.reply_count:,} of at most {model['budget']:,}"
        text = f"The language model has read {counts} sentences. {expert.heuristic_error} "
    if audit:
        text += f"Your lists and models labelled {audit[0].trusted:,} more without a question."
    if audit and (estimate := audit[0].estimate):
        text += f" Going by spot checks, about {estimate.wrong:,.0f} of those are wrong"
        text += f", and probably no more than {estimate.high:,}."
    return text


def _summarize_run(expert: PageExpert, run: Run) -> list[tuple[str, str]]:
    """Return headings and their text."""
    directory, labels, total = expert.trainer.directory, expert.index.labels, _count_words(expert)
    rule_count = int((labels.rule_tags != NO_TAG).sum())
    answered = int((labels.tags != NO_TAG).sum()) - rule_count
    trusted = run.metrics.curve[-1].heuristic_labels + rule_count
    score = describe_quality(run.check) or "Not measured: too few check sentences were labelled."
    if run.metrics.score is not None:
        score = f"On your held-out data, the model gets {100 * run.metrics.score:.0f} in 100 right."
    sources = f"Of {total:,} words, {answered:,} were labelled by you or came labelled"
    sources += f", {trusted:,} by your lists, rules and models" * bool(trusted)
    guesses = f"The labels of the other {total - answered - trusted:,} are the model's guesses."
    return [
        ("Score", score),
        ("Fine-tuned tagger" if directory.state.finetuned else "Tagger", str(directory.root)),
        ("Labelled text", "\n".join(map(str, run.label_files))),
        ("Guesses", f"{sources}. {guesses}"),
        ("Tag new text", f"leaqi predict {shlex.quote(str(directory.root))} FILE"),
        ("Answer more", "Run the same command again. You can close this tab."),
    ]
