"""Costly labellers behind one protocol, and the log of their answers."""

from leaqi_torch.experts.base import Answers, CallableExpert, Expert, GoldExpert, Question
from leaqi_torch.experts.chat import Usage
from leaqi_torch.experts.labels import parse_labels
from leaqi_torch.experts.log import AnswerLog, LoggedAnswers
from leaqi_torch.experts.querying import LanguageModelExpert
from leaqi_torch.storage.annotation_index import Answer
from leaqi_torch.storage.annotation_store import Kind

__all__ = [
    "Answer",
    "AnswerLog",
    "Answers",
    "CallableExpert",
    "Expert",
    "GoldExpert",
    "Kind",
    "LanguageModelExpert",
    "LoggedAnswers",
    "Question",
    "Usage",
    "parse_labels",
]
