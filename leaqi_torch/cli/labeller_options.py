"""The options that select heuristics, an expert and the label names."""

import json
import os
import runpy
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

Command = Callable[..., Any]
Values = dict[str, Any]
"""Option values by parameter name."""


def _define(metavar: str | None, help_text: str, **settings: Any) -> Values:
    suffix = " Repeatable." if settings.get("multiple") else ""
    return {"metavar": metavar, "help": help_text + suffix, **settings}


_define_multiple = partial(_define, multiple=True)


def _define_endpoint_options(role: str) -> dict[str, Values]:
    key_help = "The environment variable with the key.  [default: OPENAI_API_KEY, for OpenAI]"
    seconds = click.FloatRange(0, min_open=True)
    return {
        f"{role}_url": _define("URL", f"Use the language model at this OpenAI API as the {role}."),
        f"{role}_key_variable": _define("NAME", key_help),
        f"{role}_concurrency": _define(
            "N", "Parallel requests.", type=click.IntRange(1), default=4
        ),
        f"{role}_timeout": _define("SECONDS", "The timeout per request.", type=seconds, default=60),
        f"{role}_option": _define_multiple("FIELD=JSON", "A request field; null omits one."),
    }


_HEURISTIC_OPTIONS = {
    "rule": _define_multiple(
        "LABEL=PATTERN",
        "A binding rule, which always wins: a regular expression, or builtin:NAME with email, "
        "url, ip, card, iban, phone or phone:GB,DE.",
    ),
    "heuristic_function": _define_multiple("FILE.py:NAME", "A function from words to tags."),
    "patterns": _define_multiple("FILE", "spaCy or Prodigy patterns, as JSON Lines."),
    "regex": _define_multiple("LABEL=PATTERN", "A regular expression that suggests a label."),
    "gazetteer": _define_multiple("[LABEL=]FILE", "Lines of phrase<TAB>label, or a word list."),
    "lexicon": _define_multiple("FILE", "Lines of word<TAB>tag; abstains on other words."),
    "heuristic_predictions": _define_multiple(
        "FILE[,FROM=TO...]", "Any tool's predictions for some of the text, and labels to rename."
    ),
    "heuristic_model": _define_multiple(
        "NAME[,FROM=TO...]",
        "A token classifier or GLiNER model, and labels to rename; or the one at --heuristic-url.",
    ),
    "keyphrases": _define_multiple("[LABEL=]LANGUAGE", "Unsupervised keyphrases, as in en."),
    "heuristic_encoding": _define("NAME", "The heuristic files' encoding.  [default: --encoding]"),
}
_LANGUAGE_MODEL_OPTIONS = _define_endpoint_options("heuristic") | {
    "heuristic_budget": _define(
        "N", "The maximum number of sentences to send.  [default: 500]", type=click.IntRange(0)
    ),
}
_EXPERT_OPTIONS = _define_endpoint_options("expert") | {
    "expert_model": _define("NAME", "The model's name at --expert-url."),
    "expert_function": _define("FILE.py:NAME", "Use this Python function as the expert."),
}
_LABEL_OPTIONS = {
    "labels": _define(
        "NAMES|FILE", "Label names, as in PER,LOC, or a file of name<TAB>description lines."
    )
}


def _add_options(
    options: dict[str, Values], convert: Callable[[Values], Values], command: Command
) -> Command:
    """``command`` receives the keyword arguments that ``convert`` makes of the options' values."""

    @wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> Any:
        values = {name: kwargs.pop(name) for name in options}
        return command(*args, **kwargs, **convert(values))

    for name, settings in reversed(options.items()):
        click.option(f"--{name.replace('_', '-')}", show_default=True, **settings)(run_command)
    return run_command


def _create_heuristics(values: Values) -> Values:
    """``heuristics``, in order of precedence: the user's own rules, then lists, then models."""
    from leaqi_torch import heuristics as classes
    from leaqi_torch.corpus import ReadOptions

    encoding = values["heuristic_encoding"] or _get_parameter("encoding")
    rules, regexes = (
        [pair[::-1] for pair in parse_pairs(values[name], f"--{name}", "LABEL=PATTERN")]
        for name in ("rule", "regex")
    )
    heuristics: list[classes.Heuristic] = [classes.BindingRules(rules)] if rules else []
    heuristics += map(classes.FunctionHeuristic, map(_load_function, values["heuristic_function"]))
    heuristics += [classes.SpacyPatterns.read(path, encoding) for path in values["patterns"]]
    heuristics += [classes.Regexes(regexes)] if regexes else []
    for label, path in map(_split_label, values["gazetteer"]):
        heuristics.append(classes.Gazetteer.read(path, encoding, label=label))
    heuristics += [classes.Lexicon.read(path, encoding) for path in values["lexicon"]]
    for path, label_map in map(_split_label_map, values["heuristic_predictions"]):
        read = ReadOptions(encoding=encoding)
        heuristics.append(classes.PredictionsHeuristic(path, label_map, read=read))
    models, url = values["heuristic_model"], values.get("heuristic_url")
    budget, device = values.get("heuristic_budget"), _get_parameter("device") or "auto"
    if url is None and budget is None:
        heuristics += [classes.ModelHeuristic(*_split_label_map(m), device=device) for m in models]
    elif url is None or len(models) != 1:
        raise click.UsageError("A language model takes --heuristic-url and one --heuristic-model.")
    else:
        settings = _get_endpoint_settings(values, "heuristic")
        heuristics.append(classes.LanguageModelHeuristic(url, *models, budget=budget, **settings))
    for label, language in map(_split_label, values.get("keyphrases", ())):
        heuristics.append(classes.Keyphrases(label, language=language))
    return {"heuristics": heuristics}


def _read_labels(values: Values) -> Values:
    """``labels``: descriptions by name, or ``None``."""
    from leaqi_torch.experts import parse_labels

    value = values["labels"]
    return {"labels": None if value is None else parse_labels(value, _get_parameter("encoding"))}


def _create_expert(values: Values) -> Values:
    """``expert`` and ``labels``."""
    from leaqi_torch.experts import CallableExpert, LanguageModelExpert

    url, model, function = (values[f"expert_{name}"] for name in ("url", "model", "function"))
    labels = _read_labels(values)["labels"]
    if url is None and model is None:
        return {"labels": labels, "expert": function and CallableExpert(_load_function(function))}
    if url is None or model is None or function is not None:
        raise click.UsageError("Give both --expert-url and --expert-model, or --expert-function.")
    settings = _get_endpoint_settings(values, "expert") | {"descriptions": labels}
    return {"labels": labels, "expert": LanguageModelExpert(url, model, **settings)}


_ALL_HEURISTIC_OPTIONS = _HEURISTIC_OPTIONS | _LANGUAGE_MODEL_OPTIONS
# In `leaqi tag`, --keyphrases is the output option of `leaqi predict`.
_TAG_OPTIONS = {k: v for k, v in _ALL_HEURISTIC_OPTIONS.items() if k != "keyphrases"}
heuristic_options = partial(_add_options, _HEURISTIC_OPTIONS, _create_heuristics)
project_heuristic_options = partial(_add_options, _ALL_HEURISTIC_OPTIONS, _create_heuristics)
tag_heuristic_options = partial(_add_options, _TAG_OPTIONS, _create_heuristics)
label_options = partial(_add_options, _LABEL_OPTIONS, _read_labels)
expert_options = partial(_add_options, _LABEL_OPTIONS | _EXPERT_OPTIONS, _create_expert)


def _get_endpoint_settings(values: Values, role: str) -> Values:
    options: Values = {}
    for field, value in parse_pairs(values[f"{role}_option"], f"--{role}-option", "FIELD=JSON"):
        try:
            options[field] = json.loads(value)
        except ValueError:
            options[field] = value
    names = "concurrency", "timeout", "key_variable"
    return {name: values[f"{role}_{name}"] for name in names} | {"options": options}


def report_usage(*labellers: object, err: bool = False) -> None:
    """Print the reply and token counts of each language model among ``labellers``."""
    from leaqi_torch.experts.chat import ChatModel

    for model in labellers:
        if isinstance(model, ChatModel):
            click.echo(f"{model.role + ' usage':17} {model.usage}", err=err)


def _get_parameter(name: str) -> Any:
    """The value of an option that the current command may have."""
    return click.get_current_context().params.get(name)


def parse_pairs(values: Iterable[str], option: str, form: str) -> Iterator[tuple[str, str]]:
    for value in values:
        left, _, right = value.partition("=")
        if not (left and right):
            raise click.BadParameter(f"expected {form}, not {value!r}.", param_hint=option)
        yield left, right


def _split_label(value: str) -> tuple[str | None, str]:
    label, _, rest = value.partition("=")
    return (label, rest) if label and rest and not Path(value).exists() else (None, value)


def _split_label_map(value: str) -> tuple[str, dict[str, str]]:
    name, *renames = [value] if os.path.lexists(value) else value.split(",")
    return name, dict(parse_pairs(renames, f"the label map of {name}", "FROM=TO"))


def _load_function(reference: str) -> Callable[..., Any]:
    """Execute the file that the user named on the command line, and return a function of it."""
    path, _, name = reference.rpartition(":")
    if not (path.endswith(".py") and Path(path).is_file()):
        raise click.UsageError(f"Expected FILE.py:NAME with an existing file, not {reference!r}.")
    if not callable(function := runpy.run_path(path).get(name)):
        raise click.UsageError(f"{path} defines no function named {name!r}.")
    return function
