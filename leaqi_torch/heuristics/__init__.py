"""Cheap, noisy labellers behind one protocol, and binding rules."""

from leaqi_torch.heuristics.base import Heuristic, heuristic_ids
from leaqi_torch.heuristics.gazetteer import Gazetteer, Lexicon
from leaqi_torch.heuristics.language_model import LanguageModelHeuristic
from leaqi_torch.heuristics.patterns import Regexes, SpacyPatterns
from leaqi_torch.heuristics.portable import from_json, is_portable, relabelled, to_json
from leaqi_torch.heuristics.predictions import PredictionsHeuristic
from leaqi_torch.heuristics.pretrained import ModelHeuristic
from leaqi_torch.heuristics.rules import BindingRules
from leaqi_torch.heuristics.simple import (
    ColumnHeuristic,
    FunctionHeuristic,
    Keyphrases,
    RandomHeuristic,
)

__all__ = [
    "BindingRules",
    "ColumnHeuristic",
    "FunctionHeuristic",
    "Gazetteer",
    "Heuristic",
    "Keyphrases",
    "LanguageModelHeuristic",
    "Lexicon",
    "ModelHeuristic",
    "PredictionsHeuristic",
    "RandomHeuristic",
    "Regexes",
    "SpacyPatterns",
    "from_json",
    "heuristic_ids",
    "is_portable",
    "relabelled",
    "to_json",
]
