"""`Tagger.tag` from token ids on, traced into an ONNX graph of standard operators."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx.parser
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from leaqi_torch.corpus import Corpus
from leaqi_torch.errors import LeaqiError
from leaqi_torch.export.onnx_tagger import pad_windows
from leaqi_torch.modeling.batching import AttentionGroup, PackedTokens
from leaqi_torch.modeling.crf import EPSILON, Posterior
from leaqi_torch.modeling.decoding import compute_continuations
from leaqi_torch.modeling.devices import CPU
from leaqi_torch.modeling.model import LeaqiModel
from leaqi_torch.modeling.policy import compute_context

_SAMPLE = ("Nora rode home to Oban .", "So did Mr Osei 's unaccompanied choir , at 10 .", "Why ?")
# Tracing cannot capture loops. Propagate is one direction of forward-backward. Extend gives the
# probability of each span as [length - 1, first word, label], up to the longest likely span.
_HEADER = '<domain: "leaqi", opset_import: ["" : 18]>'
_PROPAGATE = """Propagate (Likelihoods, Start, Weights, Firsts) => (Priors) {
    Last, Priors = Scan (Start, Likelihoods, Firsts) <num_scan_inputs = 2,
        body = Step (Message, Likelihood, First) => (Next, Prior) {
            Prior = Where (First, Start, Message)
            Joint = Mul (Prior, Likelihood)
            Normalized = LpNormalization <p = 1> (Joint)
            Next = MatMul (Normalized, Weights)
        }>
}"""
_EXTEND = """Extend (Begins, AfterBegin, AfterInside, Following, Threshold) => (Spans) {
    True = Constant <value = bool {1}> ()
    LastMass, LastRate, LastAhead, Spans = Loop ("", True, Begins, AfterBegin, AfterInside) <
        body = Step (int64 Length, bool Open, Mass, Rate, Ahead)
            => (bool StillOpen, Longer, NextRate, NextAhead, Ended) {
            Longer = Mul (Mass, Rate)
            Ended = Sub (Mass, Longer)
            NextAhead = Gather (Ahead, Following)
            NextRate = Identity (NextAhead)
            Maximum = ReduceMax <keepdims = 0> (Longer)
            StillOpen = Greater (Maximum, Threshold)
        }>
}"""


def write_graph(model: LeaqiModel, word_inputs: list[str], path: Path) -> None:
    """``word_inputs`` name the inputs that have a value per word, besides the backbones' own."""
    corpus = Corpus.from_sentences([text.split() for text in _SAMPLE])
    subwords, windows = model.encoder.tokenize(corpus, context=False)
    inputs = {name: torch.zeros(len(corpus), dtype=torch.long) for name in word_inputs}
    for index, part in enumerate(subwords):
        for name, array in pad_windows(part, windows).items():
            inputs[name + f"_{index}" * (index > 0)] = torch.from_numpy(array.copy())
    axes = {name: [torch.export.Dim.DYNAMIC] * tensor.ndim for name, tensor in inputs.items()}
    names = {"input_names": list(inputs), "output_names": ["tags", "scores", "emissions"]}
    options: Any = names | {"dynamic_shapes": [axes], "opset_version": 18, "verbose": False}
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), torch.no_grad():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)  # they report internals, on which no user can act
        try:
            program: Any = torch.onnx.export(_Graph(model).eval(), (inputs, {}), **options)
        except torch.onnx.OnnxExporterError as error:
            message = "PyTorch cannot export this encoder to ONNX. Use --format transformers."
            raise LeaqiError(message) from error
    for text in _PROPAGATE, _EXTEND:
        function = onnx_ir.serde.deserialize_function(onnx.parser.parse_function(_HEADER + text))
        program.model.functions[function.identifier()] = function
    passes.InlinePass()(program.model)
    passes.ClearMetadataAndDocStringPass()(program.model)  # the metadata names local files
    program.model.opset_imports.pop("leaqi", None)
    program.save(path)  # weights over ONNX's limit of 2 GB go into a second file


class _Graph(nn.Module):
    """It calls ONNX functions, so it runs only once it is exported."""

    def __init__(self, model: LeaqiModel) -> None:
        super().__init__()
        self.model, backbones = model, model.encoder.backbones
        self.runners = nn.ModuleList(b.get_runner(CPU, torch.float32) for b in backbones)

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        policy, tagset = self.model.policy, self.model.config.tagset
        features = torch.cat([self._encode(index, inputs) for index in range(len(self.runners))], 1)
        vectors = self.model.projection(features.clamp(-6e4, 6e4).half().float()).half().float()
        indices, exists = _find_neighbours(inputs["sentence_ids"])
        hints = (inputs["hints"][indices] + 1) * exists if "hints" in inputs else None
        context = compute_context(policy.config, vectors[indices], exists)
        scores = emissions = policy.compute_scores(policy.compute_states(context, hints))
        if "fixed_tags" in inputs:
            own, previous, _ = inputs["fixed_tags"][indices][:, :, None]
            is_inside, tags = torch.zeros(len(tagset), dtype=torch.bool), torch.arange(len(tagset))
            is_inside[tagset.inside_ids] = True
            is_forbidden = ((own >= 0) & (own != tags)) | ((own < 0) & (previous >= 0) & is_inside)
            scores = scores.masked_fill(is_forbidden, -torch.inf)
        sequences = inputs.get("sequence_ids", inputs["sentence_ids"])
        firsts, lasts = ~_find_neighbours(sequences)[1][1:, :, None]
        # The ONNX optimizer removes the addition of an epsilon, so the floor is a clamp.
        likelihoods, weights = scores.softmax(1).clamp_min(EPSILON**0.5), policy.transitions.exp()
        start, weights, shape = weights[-1], weights[:-1], scores.shape
        forward = _call_operator("leaqi::Propagate", [likelihoods, start, weights, firsts], shape)
        reverse = [likelihoods.flip(0), torch.ones_like(start), weights.T, lasts.flip(0)]
        backward = _call_operator("leaqi::Propagate", reverse, shape).flip(0) * likelihoods
        posterior = Posterior(forward, backward / backward.sum(1, keepdim=True))
        if tagset.spans and tagset.labels:
            return *self._decode_spans(posterior, indices[2], lasts), emissions
        return *posterior.marginals.max(1)[::-1], emissions

    def _encode(self, index: int, inputs: dict[str, Tensor]) -> Tensor:
        """`Backbone.forward`, with padding treated as masked tokens."""
        names = "input_ids", "attention_mask", "cells", "cell_offsets"
        ids, mask, cells, offsets = (inputs[name + f"_{index}" * (index > 0)] for name in names)
        backbone, shape = self.model.encoder.backbones[index], (ids.shape[0], ids.shape[1])
        positions = torch.arange(shape[1]).repeat(shape[0])
        tokens = PackedTokens(
            ids.flatten(), positions, [AttentionGroup(slice(None), shape, mask > 0)]
        )
        bounds = torch.cat([offsets, offsets.new_full((1,), cells.shape[0])])
        features = backbone.pool(self.runners[index](tokens, backbone.depths), cells, bounds)
        if backbone.network is None:
            return features
        firsts = cells[offsets]  # each word takes the cell of its first subword
        words = torch.full_like(positions, -1).scatter(0, firsts, torch.arange(firsts.shape[0]))
        group = AttentionGroup(
            slice(None), shape, words.view(shape) >= 0, words.clamp_min(0), firsts
        )
        return backbone.network.transform(
            features, _find_neighbours(firsts // shape[1])[1][1], group
        )

    def _decode_spans(self, posterior: Posterior, following: Tensor, lasts: Tensor) -> list[Tensor]:
        """`decode`. To drop the less probable of overlapping spans is non-maximum suppression."""
        policy, tagset = self.model.policy, self.model.config.tagset
        rates = [c * ~lasts for c in compute_continuations(posterior, policy.transitions, tagset)]
        begins = posterior.marginals[:, tagset.begin_ids]
        threshold = begins.new_tensor(policy.config.span_threshold)
        arguments = [begins, *rates, following, threshold]
        spans = _call_operator("leaqi::Extend", arguments, (None, *begins.shape))
        extents, starts, labels = (spans > threshold).nonzero().unbind(1)
        ends, scores = starts + extents + 1, spans[extents, starts, labels]
        boxes = torch.stack([0 * starts, starts, 0 * ends + 1, ends], 1).float()
        arguments = [boxes[None], scores[None, None], torch.tensor([2**31 - 1]), torch.zeros(1)]
        kept = _call_operator("NonMaxSuppression", arguments, (None, 3), torch.long)[:, 2]
        starts, ends, inside = starts[kept], ends[kept], 2 * labels[kept] + 2
        zeros = starts.new_zeros(begins.shape[0] + 1)
        steps = zeros.scatter(0, starts, inside) - zeros.scatter(0, ends, inside)
        tags = steps.cumsum(0).scatter(0, starts, inside - 1)
        return [tags[:-1], zeros.float().scatter(0, starts, scores[kept])[:-1]]


def _find_neighbours(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """`TokenFeatures.find_neighbours` for every word."""
    words = torch.arange(group_ids.shape[0])
    indices = torch.stack([words, words - 1, words + 1])
    clipped = torch.minimum(indices.clamp_min(0), words[-1])
    return clipped, (clipped == indices) & (group_ids[clipped] == group_ids)


def _call_operator(
    name: str, inputs: list[Tensor], shape: Sequence[Any], dtype: torch.dtype = torch.float
) -> Tensor:
    """A size of ``None`` depends on the data: the tracer makes a symbol of what ``item`` gives."""
    sizes: Any = [torch.ones(2).long().sum().item() if size is None else size for size in shape]
    return torch.onnx.ops.symbolic(name, inputs, dtype=dtype, shape=sizes)
