"""One pretrained transformer with its tokenizer, pooled to a feature vector per word."""

import hashlib
import json
import logging
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from leaqi_torch.corpus import Corpus
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.batching import PackedTokens, SubwordBatch, collate, split_windows
from leaqi_torch.modeling.configuration import BackboneConfig
from leaqi_torch.modeling.devices import CPU, find_mismatch
from leaqi_torch.modeling.hub import ModelRevision, load_model, load_tokenizer, save_model
from leaqi_torch.modeling.packed_bert import PackedBert, is_supported
from leaqi_torch.modeling.quantization import quantize, record_inputs
from leaqi_torch.modeling.tokenization import WordTokenizer
from leaqi_torch.modeling.word_network import WordNetwork

logger = logging.getLogger(__name__)

_UNUSED_PREFIXES = ("pooler.", "decoder.")
_CALIBRATION_TEXT = (
    "On Monday , 3 March 2014 , Dr Nora Vance of the Harbour Institute in Lisbon said that low - "
    "dose aspirin ( 75 mg ) had not reduced the risk of stroke . Why ? Nobody knows ! "
    "Η Αθήνα , Москва , 東京 und Köln : l ' été 2 - 1 ."
)


class Backbone(nn.Module):
    """A word's features join four vectors: the mean of its subwords a third of the way up and at
    the top, and its first and last subword two thirds of the way up. In a fast export, they come
    from a `WordNetwork` on the top layer instead.

    ``transformer`` loads on first use. Inference runs on a faster copy, which is rebuilt when the
    weights change.
    """

    _anchor: Tensor  # empty; it follows the module's device

    def __init__(
        self,
        source: ModelRevision,
        config: BackboneConfig | None = None,
        *,
        transformer: nn.Module | None = None,
        tokenizer: Any = None,
    ) -> None:
        """With ``transformer`` and ``tokenizer``, ``source`` only says what they derive from."""
        super().__init__()
        self._source, self.config = source, config or BackboneConfig()
        self._versions: list[float] | None = None  # of the weights that ``_source`` describes
        self._runners: dict[object, nn.Module] = {}
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self.network: WordNetwork | None = None
        if transformer is not None:
            self._modules["transformer"], self._versions, self.tokenizer = (
                transformer,
                [],
                tokenizer,
            )
        if self.config.network:
            size = self.architecture["hidden_size"] * (3 if self.config.network.reads_ends else 1)
            self.network = WordNetwork(size, self.config.network)

    def __getstate__(self) -> dict[str, Any]:
        """A used transformers model holds hooks that cannot be pickled, so it is rebuilt."""
        is_stored = not self.source.local or Path(self.source.name).is_dir()
        modules: dict[str, Any] = dict(self._modules)
        state = vars(self) | {"_runners": {}, "_modules": modules, "_versions": None}
        state.pop("word_tokenizer", None)  # a copy would lose ``encode_special_tokens``
        if (model := modules.pop("transformer", None)) and not is_stored:
            state["weights"] = type(model), model.config, model.state_dict()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weights" in state:
            model_class, config, weights = vars(self).pop("weights")
            self._install(model_class(config)).load_state_dict(weights)
            self._versions = self._get_versions()

    @property
    def source(self) -> ModelRevision:
        """After the weights have changed, it is local, and its revision is their digest."""
        if self._versions is not None and self._versions != (versions := self._get_versions()):
            digest = hashlib.sha256(self._source.revision.encode())
            for weight in self.transformer.parameters():
                digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
            name = f"{self._source.name.removesuffix(', fine-tuned')}, fine-tuned"
            self._source = ModelRevision(name, digest.hexdigest(), local=True)
            self._versions, self._runners = versions, {}
        return self._source

    @property
    def transformer(self) -> Any:
        """The transformers model, in float32."""
        if "transformer" not in self._modules:
            model, missing = load_model("AutoModel", *self._source.address)
            if missing := [key for key in missing if not key.startswith(_UNUSED_PREFIXES)]:
                raise LeaqiError(
                    f"The weights of {self._source.name} do not fit its config.json: they lack "
                    f"{missing[0]} and {len(missing) - 1} more. Save it again with save_pretrained."
                )
            self._install(model.get_encoder() if hasattr(model, "decoder") else model)
            self._versions = self._get_versions()
        return self._modules["transformer"]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(*self._source.address)

    @cached_property
    def word_tokenizer(self) -> WordTokenizer:
        return WordTokenizer(self.tokenizer, self.config)

    @cached_property
    def architecture(self) -> dict[str, Any]:
        """The transformer's configuration."""
        if "transformer" not in self._modules:
            with suppress(OSError, ValueError):
                config = json.loads(self._source.find_file("config.json").read_bytes())
                if is_supported(config):
                    return config
        config = self.transformer.config
        return config.to_dict() | {name: getattr(config, name) for name in config.attribute_map}

    @property
    def width(self) -> int:
        network = self.config.network
        return network.output_size if network else 4 * self.architecture["hidden_size"]

    @property
    def layer_count(self) -> int:
        count = self.architecture["num_hidden_layers"]
        return min(count, self.config.layer_count or count)

    @property
    def capacity(self) -> int:
        """Subwords in a window. RoBERTa reserves two positions, and XLNet's -1 means no limit."""
        limit, size = (
            self.architecture.get("max_position_embeddings") or -1,
            self.config.window_size,
        )
        special_count = len(self.word_tokenizer.prefix + self.word_tokenizer.suffix)
        return (size if limit < 0 else min(size, limit - 2)) - special_count

    @property
    def depths(self) -> list[int]:
        """The layers whose output `pool` reads."""
        thirds = (3,) if self.config.network else (1, 2, 3)
        return [-(-self.layer_count * third // 3) for third in thirds]

    def forward(self, batch: SubwordBatch, runner: nn.Module | None = None) -> Tensor:
        """[word, width], through the trainable weights, or through a `get_runner`."""
        if runner is None:
            runner = self._runners.get("trainable") or self._share_weights()
            self._runners["trainable"] = runner.train(self.training)
        features = self.pool(runner(batch.tokens, self.depths), *batch[1:3])
        if self.network is None:
            return features
        return self.network(features.to(self._anchor), batch.word_counts)

    def pool(self, states: list[Tensor], subword_indices: Tensor, word_offsets: Tensor) -> Tensor:
        """[word, feature], from the [token, hidden] output of each of `depths`."""
        ends = [subword_indices[word_offsets[:-1]], subword_indices[word_offsets[1:] - 1]]
        if network := self.config.network:
            averaged, sampled, ends = states, states[0], ends * network.reads_ends
        else:
            averaged, sampled = states[::2], states[1]
        means = [embedding_bag(subword_indices, layer, word_offsets[:-1]) for layer in averaged]
        return torch.cat([*means, *(sampled.index_select(0, indices) for indices in ends)], 1)

    @torch.no_grad()
    def get_runner(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """Return a frozen copy in ``dtype``, or in float32 if that does not keep the features."""
        if (key := (self.source, device, dtype)) not in self._runners:
            runner = self._copy_weights(CPU, torch.float32)
            with record_inputs(runner) as samples:
                expected = self._probe(runner, CPU)

            def convert() -> Tensor:
                nonlocal runner
                if dtype == torch.int8:
                    quantize(runner, samples)
                elif device != CPU:
                    runner = self._copy_weights(device, dtype)
                return self._probe(runner, device)

            if cause := find_mismatch(convert, expected):
                logger.warning("Not using %s on %s (%s); using float32.", dtype, device, cause)
                runner = self._copy_weights(device, torch.float32)
            self._runners[key] = runner
        return self._runners[key]

    def save(self, directory: Path) -> None:
        save_model(self.transformer, self.tokenizer, directory)

    def _install(self, model: nn.Module) -> nn.Module:
        self._modules["transformer"] = model.train(self.training).to(self._anchor.device)
        return model

    def _get_versions(self) -> list[float]:
        """PyTorch counts a tensor's in-place changes, but not those of a fused optimizer."""
        weights = list(self.transformer.parameters())
        samples = torch.cat([weight.detach().flatten()[:4] for weight in weights]).nan_to_num()
        return [*(weight._version for weight in weights), *samples.tolist()]

    def _share_weights(self) -> nn.Module:
        if is_supported(self.architecture):
            return PackedBert(
                self.architecture, self.transformer.state_dict(keep_vars=True), self.layer_count
            )
        return _PaddedTransformer(self.transformer)

    def _copy_weights(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        if not is_supported(self.architecture):
            return _PaddedTransformer(deepcopy(self.transformer).to(device, dtype)).eval()

        def build(weights: dict[str, Tensor]) -> nn.Module:
            converted = {name: weight.to(device).to(dtype) for name, weight in weights.items()}
            return PackedBert(self.architecture, converted, self.layer_count).eval()

        if "transformer" not in self._modules:
            with suppress(OSError, KeyError, safetensors.SafetensorError):  # transformers explains
                weights = safetensors.torch.load_file(self._source.find_file("model.safetensors"))
                return build({_normalize_name(name): weights[name] for name in weights})
        return build(self.transformer.state_dict())

    def _probe(self, runner: nn.Module, device: torch.device) -> Tensor:
        corpus = Corpus.from_sentences([_CALIBRATION_TEXT.split()])
        subwords = self.word_tokenizer(corpus)
        windows = split_windows(corpus, subwords.offsets, self.capacity, context=False)
        batch = collate(windows, subwords, device, pad=True)
        try:
            return self.pool(runner(batch.tokens, self.depths), *batch[1:3])
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise LeaqiError(
                f"{self._source.name} does not turn its tokenizer's ids into one vector each "
                f"({type(error).__name__}: {error}). Choose a text encoder."
            ) from error


def _normalize_name(name: str) -> str:
    """A file may hold a task model's prefix, and the names that TensorFlow's layer norm had."""
    name = name.removeprefix("bert.").removeprefix("roberta.").removeprefix("mpnet.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


class _PaddedTransformer(nn.Module):
    """Any transformers model, with the interface of `PackedBert`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: PackedTokens, depths: list[int]) -> list[Tensor]:
        outputs = []
        for group in tokens.groups:
            mask = None if group.mask is None else group.mask.long()
            inputs = {"input_ids": group.pad(tokens.input_ids), "attention_mask": mask}
            states = self.model(**inputs, output_hidden_states=True).hidden_states
            outputs.append([group.pack(states[depth]) for depth in depths])
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]
