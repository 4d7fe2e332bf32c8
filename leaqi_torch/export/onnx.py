"""Export a tagger as an ONNX graph, with a single Python file that prepares its inputs."""

import json
import re
from copy import deepcopy
from dataclasses import asdict, replace
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from inspect import getsource
from pathlib import Path
from typing import Any

import numpy as np

from leaqi_torch.corpus import Corpus
from leaqi_torch.errors import LeaqiError
from leaqi_torch.export.directory import create_export_directory, write_card
from leaqi_torch.export.privacy import load_public_model
from leaqi_torch.heuristics import BindingRules, Heuristic, Regexes, SpacyPatterns
from leaqi_torch.heuristics.portable import is_lightweight, to_json
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.model import LeaqiModel
from leaqi_torch.tagger import Tagger

_RUNTIME_MODULES = """errors corpus.files corpus.tables corpus.splitter corpus.corpus corpus.schemes
    corpus.segmentation corpus.predictions heuristics.base heuristics.patterns heuristics.gazetteer
    heuristics.rules modeling.configuration modeling.tokenization modeling.windows
    export.onnx_tagger"""  # in the order of their imports
_PROBES = ("The ferry from Oban was two hours late , so the choir sang . " * 30, "Vance")
_TOLERANCE = 0.05  # of a logit; vectors are rounded to half precision


def export_onnx(
    tagger: Tagger | str | Path,
    out: str | Path,
    *,
    word_lists: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a directory that tags as ``tagger`` does at full precision, without PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise LeaqiError('Exporting to ONNX needs more packages: pip install ".[onnx]" in a clone')
    from leaqi_torch.export.onnx_graph import write_graph

    with create_export_directory(Path(out), overwrite=overwrite) as directory:
        model = deepcopy(load_public_model(tagger, word_lists)).cpu()
        model.encoder = Encoder(list(model.encoder.backbones), device="cpu", precision="full")
        write_graph(model, write_settings(model, directory), directory / "model.onnx")
        _check_graph(model, directory)


def write_settings(model: LeaqiModel, directory: Path) -> list[str]:
    """Write every file but the graph, and return the names of the graph's per-word inputs."""
    config, backbones = model.config, []
    rules = [h for h in config.heuristics if isinstance(h, BindingRules)]
    sources = [h for h in config.heuristics if h not in rules]
    converted = list(map(_serialize_heuristic, sources))
    hints = "given" if None in converted else "gazetteers" if sources else "none"
    for index, backbone in enumerate(model.encoder.backbones):
        name, tokenizer = f"tokenizer{f'_{index}' * (index > 0)}.json", backbone.word_tokenizer
        (directory / name).write_text(tokenizer.backend.to_str(), encoding="utf-8")
        entry = {"tokenizer": name, "prefix": tokenizer.prefix, "suffix": tokenizer.suffix}
        entry |= {"unk_token_id": tokenizer.unknown_id, "config": asdict(backbone.config)}
        backbones.append(entry | {"all_special_ids": sorted(tokenizer.special_ids)})
    settings = asdict(config.tagset) | {
        "tags": config.tagset.tags,
        "hints": hints,
        "context": config.context,
        "capacity": min(backbone.capacity for backbone in model.encoder.backbones),
        "backbones": backbones,
        "word_pattern": config.splitter.pattern.pattern,
        "cut_pattern": config.splitter.cut_pattern and config.splitter.cut_pattern.pattern,
        "splitter": config.splitter.to_json(),
    }
    heuristics = [*map(to_json, rules), *([] if hints == "given" else converted)]
    for name, value in ("settings.json", settings), ("heuristics.json", heuristics):
        (directory / name).write_text(json.dumps(value, indent=1))
    (directory / "onnx_tagger.py").write_text(_bundle_runtime(), encoding="utf-8")
    usage = files("leaqi_torch.export").joinpath("onnx_card.md").read_text("utf-8")
    if hints == "given":  # raw text needs heuristics that the export cannot run
        usage = re.sub(r"(?m)^print\(tagger.predict.*\n", "", usage)
        usage = usage.replace("([words])", "([words], hints=[[None] * len(words)])  # see below")
        config = replace(config, heuristics=tuple(rules))
    write_card(directory, config, model.encoder, "onnx", usage)
    optional = {"sequence_ids": config.spans_cross_sentences, "hints": sources, "fixed_tags": rules}
    return ["sentence_ids", *filter(optional.get, optional)]


def _serialize_heuristic(heuristic: Heuristic) -> dict[str, Any] | None:
    """Return None if it needs spaCy, a model or a column. Plain patterns become expressions."""
    if type(heuristic) is not SpacyPatterns:
        return to_json(heuristic) if is_lightweight(heuristic) else None
    rules = []
    for rule in heuristic.to_data()["patterns"]:
        pattern, parts = rule["pattern"], []
        for token in [{"TEXT": pattern}] if isinstance(pattern, str) else pattern:
            match [(name.upper(), value) for name, value in token.items()]:
                case [("TEXT" | "ORTH", str(text))]:
                    parts.append(re.escape(text))
                case [("LOWER", str(text))]:  # spaCy never matches capitals or a space there
                    is_possible = text.split() == [text.lower()]
                    parts.append(f"(?i:{re.escape(text)})" if is_possible else "(?!)")
                case _:
                    return None
        rules.append((" ?".join(parts), rule["label"]))
    return to_json(Regexes(rules))


def _bundle_runtime() -> str:
    """Concatenate the modules. A private name that an earlier one defines too gets a suffix."""
    sources, defined = list[str](), set[str]()
    for module in (import_module(f"leaqi_torch.{name}") for name in _RUNTIME_MODULES.split()):
        source = re.sub(r"(?m)^from leaqi_torch\S* import (\([^)]*\)|.*)\n", "", getsource(module))
        names = {name for name in vars(module) if re.match("_[^_]", name)}
        for name in names & defined:
            source = re.sub(rf"\b{name}\b", f"{name}_{len(sources)}", source)
        defined |= names
        sources.append(f"# {module.__name__}\n{source}")
    return "\n\n".join(["# Generated by leaqi-torch. OnnxTagger is at the end.", *sources])


def _check_graph(model: LeaqiModel, directory: Path) -> None:
    """A trace can freeze a choice that depends on length, so try other lengths than it saw."""
    from leaqi_torch.export.onnx_tagger import OnnxTagger

    exported = OnnxTagger(directory, providers=["CPUExecutionProvider"])
    tagger = Tagger(model.replace(config=replace(model.config, heuristics=())))
    for corpus in (Corpus.from_sentences([text.split()]) for text in _PROBES):
        column: Any = [None] * len(corpus) if exported.settings["hints"] == "given" else None
        corpus, inputs = exported.prepare_inputs(replace(corpus, heuristic_tags=column))
        expected = model.policy(replace(tagger.words(corpus), hints=inputs.get("hints"))).detach()
        if not np.allclose(exported.session.run(None, inputs)[-1], expected, 0, _TOLERANCE):
            raise LeaqiError(
                "The ONNX graph of this encoder does not give the tagger's scores. Use --format "
                "transformers, or train with another --encoder."
            )
