"""Checkpoints of versions 1 and 2 in today's terms. They predict what they did."""

import re
from typing import Any

import safetensors.torch
from torch import Tensor

from leaqi_torch.modeling.backbone import Backbone

# Each field's name in version 2, and the value that version 1 had in its code.
_POLICY_FIELDS = {
    "word_variance": ("own", 0.4),
    "neighbour_variance": ("neighbour", 0.2),
    "similarity_scale": ("likeness", 1.5),
    "mean_similarity": ("usual_likeness", 0.25),
    "bias_scale": ("bias", 0.4),
    "kernel_sharpness": ("sharpness", 2.5),
    "context_kernel_weight": ("context_match", 0.6),
    "guide_weight": ("guide_prior", 0.6),
    "min_guide_logit": ("guide_floor", -10.0),
    "guide_probability_scale": ("guide_probability", 0.4),
    "guide_logit_scale": ("guide_logit", 0.06),
    "hint_weight": ("hint_prior", 2.6),
    "outside_hint_weight": ("outside_hint_prior", 2.6),
    "hint_scale": ("own_hint", 0.2),
    "neighbour_hint_scale": ("neighbour_hint", 0.1),
    "span_threshold": ("keep_above", 0.35),
}
_BACKBONE_FIELDS = {
    "window_size": ("window", 256),
    "max_subwords": ("max_pieces", 24),
    "max_acronym_length": ("longest_acronym", 4),
}
_NETWORK_FIELDS = {
    "ends": "reads_ends",
    "width": "hidden_size",
    "below": "lower_layer_count",
    "above": "upper_layer_count",
    "heads": "head_count",
    "outputs": "output_size",
}
_TENSOR_NAMES = {
    "anchors|centres": "centers",
    "votes|coefficients": "hidden_weight",
    "transitions|moves": "transition_scores",
    "merged": "tag_map",
    "difference": "difference_classifier",
    "enter|mix|keys_and_values": "input",
    "leave|back": "output",
}


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["version"] > 2:
        return manifest
    policy, recipe, encoder = (
        manifest.get("policy", {}),
        manifest.get("recipe", {}),
        manifest["encoder"],
    )
    config = {name: recipe.get(*stored) for name, stored in _BACKBONE_FIELDS.items()}
    if network := recipe.get("network"):
        config["network"] = {_NETWORK_FIELDS[name]: value for name, value in network.items()}
    entry = {"directory": encoder["folder"]} if "folder" in encoder else encoder
    return manifest | {
        "policy": {name: policy.get(*stored) for name, stored in _POLICY_FIELDS.items()},
        "backbones": [entry | {"config": config}],
        "spans_cross_sentences": False,
    }


def migrate_tensors(
    tensors: dict[str, Tensor], version: int, backbone: Backbone
) -> dict[str, Tensor]:
    if version > 2:
        return tensors
    if backbone.network:
        network = safetensors.torch.load_file(backbone.source.find_file("word-network.safetensors"))
        tensors = tensors | {f"network0.{name}": tensor for name, tensor in network.items()}
    for old, new in _TENSOR_NAMES.items():
        tensors = {re.sub(rf"\b({old})\b", new, name): tensor for name, tensor in tensors.items()}
    if version == 1:
        scores = tensors["policy.transition_scores"]
        tensors["policy.allowed"] = scores.isfinite()
        scores.masked_fill_(scores.isinf(), 0)
    return tensors
