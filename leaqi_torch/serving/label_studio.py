"""Label Studio's side of its ML backend protocol: labeling interfaces, tasks and results."""

import re
from statistics import fmean
from typing import Any, NamedTuple
from xml.etree import ElementTree

from leaqi_torch.corpus import Span
from leaqi_torch.corpus.writers import label_studio_prediction
from leaqi_torch.errors import LeaqiError

SURROGATE = re.compile("[\ud800-\udfff]")
_VARIABLE = re.compile(r"\$([\w\[\].{}]+)", re.ASCII)


class Control(NamedTuple):
    """A ``<Labels>`` element on a ``<Text>``, and its names for the tagger's labels."""

    from_name: str
    to_name: str
    template: str
    labels: dict[str, str]

    def render_text(self, task: Any) -> str:
        """The text that the editor displays, to which offsets refer."""
        if not (isinstance(task, dict) and isinstance(data := task.get("data"), dict)):
            raise LeaqiError('Each task is an object with "data".')

        def substitute(variable: re.Match[str]) -> str:
            value, path = data, variable[1]
            try:
                for key in [path] if path in data else re.findall(r"[^.\[\]]+", path):
                    value = value[int(key) if isinstance(value, list) else key]
            except (LookupError, TypeError, ValueError):
                if "$undefined$" not in data:  # the key for the lines of an uploaded text file
                    raise LeaqiError(f"Task {task.get('id')} has no {variable[0]}.") from None
                value = data["$undefined$"]
            return _stringify(value)

        return SURROGATE.sub("\ufffd", _VARIABLE.sub(substitute, self.template))


def _stringify(value: Any) -> str:
    """Like JavaScript's ``String``."""
    if isinstance(value, list):
        return ",".join(map(_stringify, value))
    if isinstance(value, int | float):
        return str(value).lower().removesuffix(".0")
    return value if isinstance(value, str) else "[object Object]" * (value is not None)


def parse_controls(config: object, labels: tuple[str, ...]) -> list[Control]:
    """A label matches by value, alias or ``predicted_values``; failing that, ignoring case."""
    if not isinstance(config, str) or "<!DOCTYPE" in config:
        raise LeaqiError("Give the project's labeling interface, as XML without a DOCTYPE.")
    try:
        view, controls = ElementTree.fromstring(config), []
    except (ElementTree.ParseError, ValueError) as error:
        raise LeaqiError(f"The project's labeling interface is not XML: {error}.") from None
    texts = {text.get("name", ""): text for text in view.iter("Text")}
    for element in view.iter("Labels"):
        stored, target = {}, element.get("toName", "")
        for label in element.iter("Label"):
            value, alias = label.get("value", ""), label.get("alias")
            for name in value, alias or value, *label.get("predicted_values", value).split(","):
                stored[name.strip()] = alias or value
        stored = {name.casefold(): value for name, value in stored.items()} | stored
        names = {k: own for k in labels if (own := stored.get(k) or stored.get(k.casefold()))}
        if names and (text := texts.get(target)) is not None:
            if text.get("valueType", "").lower() == "url" or "base64" in text.get("encoding", ""):
                raise LeaqiError("This server fetches no files and decodes no base64 for <Text>.")
            controls.append(Control(element.get("name", ""), target, text.get("value", ""), names))
    if not controls:
        expected = f"<Labels> on a <Text>, with some of the tagger's labels: {', '.join(labels)}"
        raise LeaqiError(f"The project's labeling interface needs {expected}.")
    return controls


def build_result(
    controls: list[Control], texts: list[str], spans: dict[str, list[Span]], version: str
) -> dict[str, Any]:
    """One task's prediction, whose score is the mean of its spans'. ``spans`` is keyed by text."""
    regions = []
    for (from_name, to_name, _, names), text in zip(controls, texts, strict=True):
        known = (s._replace(label=names[s.label]) for s in spans[text] if s.label in names)
        regions += label_studio_prediction(known, from_name, to_name)["result"]
    regions = [region | {"id": f"span{index}"} for index, region in enumerate(regions)]
    score = fmean([region["score"] for region in regions] or [0])
    return {"model_version": version, "result": regions, "score": score}
