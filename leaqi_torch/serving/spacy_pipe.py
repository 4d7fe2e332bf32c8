"""``nlp.add_pipe("leaqi", config={"model": DIR})``, found through spaCy's entry points."""

import shutil
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from zipfile import ZipFile

from spacy.language import Language
from spacy.scorer import get_ner_prf
from spacy.tokens import Doc
from spacy.util import filter_spans, load_config, minibatch

from leaqi_torch.errors import LeaqiError


@Language.factory(
    "leaqi",
    assigns=["doc.ents", "token.ent_iob", "token.ent_type"],
    default_config={"model": None, "threshold": None, "device": "auto"},
    default_score_weights={"ents_f": 1.0, "ents_p": 0.0, "ents_r": 0.0, "ents_per_type": None},
)
class SpacyTagger:
    """Adds spans to ``doc.ents``, widened to tokens that are neither in an entity nor blocked."""

    def __init__(
        self, nlp: Language, name: str, model: str | None, threshold: float | None, device: str
    ) -> None:
        self.threshold, self.device, self.labels = threshold, device, tuple[str, ...]()
        if model is not None:
            self.from_disk(model)

    def __call__(self, doc: Doc) -> Doc:
        return next(self.pipe([doc]))

    def pipe(self, docs: Iterable[Doc], batch_size: int = 1000) -> Iterator[Doc]:
        if not hasattr(self, "tagger"):
            raise LeaqiError('The leaqi component has no tagger. Give config={"model": DIR}.')
        for batch in minibatch(docs, batch_size):
            predictions = self.tagger([doc.text for doc in batch], threshold=self.threshold)
            for doc, prediction in zip(batch, predictions, strict=True):
                spans = (doc.char_span(*s[:3], alignment_mode="expand") for s in prediction.spans)
                free = [s for s in spans if s and all(t.ent_iob_ in ("", "O") for t in s)]
                doc.set_ents(filter_spans(free), default="unmodified")
                unset = [doc[token.i : token.i + 1] for token in doc if not token.ent_iob]
                doc.set_ents([], outside=unset, default="unmodified")
                yield doc

    def score(self, examples: Iterable[Any], **_: Any) -> dict[str, Any]:
        return get_ner_prf(examples)

    def to_disk(self, path: str | Path, **_: Any) -> None:
        """The pipeline's saved configuration must not refer to the tagger's original location."""
        self.tagger.save(path := Path(path), with_encoder=True)
        if (config_path := path.with_name("config.cfg")).is_file():
            config = load_config(config_path)
            config["components"].get(path.name, {})["model"] = None
            config.to_disk(config_path, interpolate=False)

    def from_disk(self, path: str | Path, **_: Any) -> Self:
        from leaqi_torch.tagger import Tagger  # spaCy imports every entry point for any pipeline

        self.tagger = Tagger.load(path, device=self.device)
        if not self.tagger.tagset.spans:
            raise LeaqiError(f"{path} predicts plain tags, and doc.ents holds only spans.")
        self.labels = self.tagger.tagset.labels
        return self

    def to_bytes(self, **_: Any) -> bytes:
        with TemporaryDirectory() as directory:
            self.to_disk(path := f"{directory}/tagger")
            return Path(shutil.make_archive(path, "zip", path)).read_bytes()

    def from_bytes(self, data: bytes, **_: Any) -> Self:
        self._directory = TemporaryDirectory()  # the encoder's weights are read on first use
        ZipFile(BytesIO(data)).extractall(self._directory.name)
        return self.from_disk(self._directory.name)
