"""The hyperparameters of learning: one set for all corpora, chosen on dev data."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ProjectionConfig:
    size: int = 512
    variance_exponent: float = 0.12
    sample_size: int = 6144
    """Words. A corpus of under a third as many is topped up with generic text."""


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """Fitting the heads on frozen features."""

    hidden_ratio: int = 8
    """Random features per dimension of a word's vector."""
    prior_scale: float = 16.0
    """The prior's standard deviation, which shrinks by ``(1 + labels / decay_count) ** -decay``."""
    decay_count: int = 300
    decay: float = 0.36
    step_count: int = 40
    round_step_count: int = 40
    max_row_count: int = 20_000
    """More labels are sampled, with a preference for those that a linear fit gets wrong."""
    trusted_weight: float = 0.3
    """The weight of a trusted label, relative to an answer."""
    label_covariance: float = 0.64
    """This and the next two make up the prior covariance of two span tags."""
    position_covariance: float = 1.44
    tag_variance: float = 0.04
    guide_row_count: int = 6000
    guide_scale: float = 1.5
    hinted_guide_weight: float = 0.6
    """The guide counts for less where the policy also reads the heuristic itself."""
    min_guide_gain: float = 0.02
    """The share of the held-out loss that a heuristic's guide must save, to be kept."""
    max_hint_weight: float = 6.0
    """Of a model or a column that prediction reads, while the expert always agrees with it."""
    hint_exponent: float = 1.5
    prior_agreement_count: int = 3
    zero_shot_scale: float = 3.0
    zero_shot_half_life: int = 300
    """The number of labelled words at which the zero-shot guide has half its weight."""
    isolated_share: float = 0.25
    """The share of a document corpus's words that are encoded again without their context."""
    isolated_word_count: int = 12_000
    isolated_weight: float = 0.3
    transition_scale: float = 0.3
    transition_word_count: int = 16_000
    typical_span_rate: float = 0.013
    """Spans per word. Where they are rarer, a logit adjustment lowers the score of ``O``."""
    adjustment_scale: float = 1.5
    max_adjustment: float = 4.5
    adjustment_half_count: int = 60
    """Labelled words. ``O`` answers push unseen spans down, so the adjustment grows with them."""
    difference_row_count: int = 2048
    difference_step_count: int = 8
    neutral_confidence: float = 0.7
    """A heuristic's confidence that says as much as none."""


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    min_round_size: int = 6
    max_round_size: int = 600
    growth: float = 0.22
    """A round's questions, as a share of the answers so far."""
    scored_word_count: int = 32_000
    candidate_count: int = 1200
    uncertainty_exponent: float = 4
    """Candidates are drawn in proportion to this power of their uncertainty."""
    conditioning_count: int = 1000
    """How many of the latest answers variance reduction conditions on."""
    noise_variance: float = 0.3
    agreed_question_value: float = 0.1
    """A question's gain is multiplied by this plus the probability that the heuristic is wrong."""
    question_cost: float = 30
    """What turning to a question costs the expert, in words read."""
    trusted_per_question: tuple[float, float] = (0.1, 60)
    """The minimum, and what an agreement rate of 1 adds."""
    agreement_exponent: int = 8
    prior_disagreement_count: int = 6
    """The first questions miss the heuristic's systematic errors, which the guide has copied."""
    max_trusted_count: int = 3000
    tasting_share: float = 0.1
    search_share: float = 0.3
    """The share of a round that may go to searching for labels that no answer has."""
    search_limit: float = 0.5
    """A label may never occur, so its attempts stay below this times the root of the answers."""


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    max_batch_size: int = 32
    """Sentences. A batch has one for every ``warmup_count`` that were read."""
    warmup_count: int = 8
    step_count: int = 8
    replay_batch_size: int = 128
    learning_rate: float = 0.1
    transition_learning_rate: float = 0.01
    averaging_rate: float = 0.1


@dataclass(frozen=True, kw_only=True)
class ZeroShotConfig:
    """Pairs are for a name, then for a term."""

    max_word_count: int = 60_000
    prompt_share: float = 0.55
    """Prompts get this share of the sample's subwords, up to ``max_prompt_subwords``."""
    max_prompt_subwords: int = 50_000
    min_list_coverage: float = 0.5
    """A list of every label that finds this share of the expected spans is the better start."""
    max_match_count: int = 2000
    name_priority: float = 3.0
    """A mention of a name is as worth prompting for as so many of a term."""
    sharpness: float = 14.0
    """How steeply a mention prefers the evidence of the most similar mentions."""
    neighbour_share: float = 0.67
    midpoint: tuple[float, float] = (-6.2, -4.4)
    """The log-probability of the labels' words at which a mention is as likely in as out."""
    slope: tuple[float, float] = (0.7, 1.5)
    min_probability: tuple[float, float] = (0.1, 0.0)
    """Of having a label: names and descriptions can mislead."""
    default_probability: tuple[float, float] = (0.4, 0.15)
    """That probability when no label's wording means anything to the encoder."""
    temperature: float = 0.35
    catch_all_penalty: float = 3.0
    example_label_weight: float = 10.0
    example_span_weight: float = 3.0
    """What similarity to the examples adds to a label's score, and to the odds of having one."""


@dataclass(frozen=True, kw_only=True)
class FinetuningConfig:
    """Pairs by device are for a CPU, then for a GPU."""

    learning_rate: float = 6e-5
    """For a batch of ``reference_words``. It grows with the root of the batch."""
    reference_words: int = 500
    head_learning_rate: float = 1e-3
    online_learning_rate: float = 2e-5
    batch_words: tuple[tuple[int, int], ...] = ((250, 500), (250, 2000))
    """By device, the range of a batch that gives ``min_step_count`` steps."""
    min_step_count: int = 300
    target_words: int = 120_000
    """Read in all epochs together, within ``epoch_range``."""
    epoch_range: tuple[int, int] = (2, 8)
    max_epoch_words: tuple[int, int] = (120_000, 400_000)
    """By device, unless the windows with a label hold more."""
    spanless_rate: float = 0.3
    """How often a window with no label and no likely span is read."""
    mask_rates: tuple[tuple[float, float], ...] = ((0.05, 0.1), (0.1, 0.2))
    """Of subwords outside and inside spans: with every label, then with pseudo-labels."""
    answer_weight: float = 2.0
    difference_weight: float = 0.1


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    finetuning: FinetuningConfig = FinetuningConfig()
    fit: FitConfig = FitConfig()
    pool: PoolConfig = PoolConfig()
    stream: StreamConfig = StreamConfig()
    zero_shot: ZeroShotConfig = ZeroShotConfig()
