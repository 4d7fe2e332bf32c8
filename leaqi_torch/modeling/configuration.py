"""The values that give a model's weights their meaning. A checkpoint stores them."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class WordNetworkConfig:
    reads_ends: bool = False
    """Whether it reads each word's first and last subword, besides their mean."""
    hidden_size: int = 128
    lower_layer_count: int = 2
    """Convolutions before the attention."""
    upper_layer_count: int = 1
    head_count: int = 2
    output_size: int = 32


@dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    """How a transformer turns words into features."""

    window_size: int = 256
    """In subwords."""
    max_subwords: int = 24
    """A longer word is represented by its first and last subwords."""
    max_acronym_length: int = 4
    """A longer upper-case word is title-cased."""
    layer_count: int | None = None
    """Only so many of the lowest layers are run; by default all."""
    network: WordNetworkConfig | None = None
    """In a fast export, what turns the top layer into features."""

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        network: Any = value.get("network") and WordNetworkConfig(**value["network"])
        return cls(**value | {"network": network})


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    """Variances are those of each input block, and so set its prior. Chosen on dev data."""

    word_variance: float = 1.0
    neighbour_variance: float = 0.3
    similarity_scale: float = 1.5
    """Of a word's cosine with each neighbour, less ``mean_similarity``."""
    mean_similarity: float = 0.25
    bias_scale: float = 0.4
    kernel_sharpness: float = 2.5
    """The hidden layer approximates the kernel ``exp(kernel_sharpness * (cosine - 1))``."""
    context_kernel_weight: float = 0.6
    """In a radial-basis layer, what matching neighbours add."""
    guide_weight: float = 1.0
    """The weight of the guide's log-probabilities in the scores."""
    min_guide_logit: float = -10.0
    guide_probability_scale: float = 0.4
    """This and the next scale the guide's output as inputs."""
    guide_logit_scale: float = 0.06
    hint_weight: float = 2.6
    """What a saved heuristic's tag adds to that tag's score."""
    outside_hint_weight: float = 2.6
    """The same for the first tag, which under spans is ``O``."""
    hint_scale: float = 0.2
    neighbour_hint_scale: float = 0.1
    span_threshold: float = 0.3
    """F1 is highest when every span more probable than about half that F1 is kept."""
    coverage_threshold: float = 0.15
    """For redaction: a word is covered if it is this likely to be in some span."""
