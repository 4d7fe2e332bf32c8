"""What the benchmarks race: transformers' pipeline and Trainer, and int8 libraries."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, pairwise
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from leaqi_torch.corpus import TagSet
from leaqi_torch.modeling.devices import get_autocast_dtype
from leaqi_torch.zero_shot.mention_detection import read_primer


def create_pipeline(model, device):
    """Texts and a batch size to spans. With a stride, so that it too reads long texts whole."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tag = transformers.pipeline(
        "token-classification",
        model,
        aggregation_strategy="simple",
        stride=32,
        device=device,
        dtype=dtype,
    )
    return lambda texts, batch_size: tag(texts, batch_size=batch_size)


def create_int8(library, backbone, directory, worker_count, batch_size=8):
    """Return a function from texts to a tag per subword, in sorted batches.

    It decodes no spans, and its head is untrained, which changes no timing.
    """
    name, thread_count = backbone.source.name, max(1, torch.get_num_threads() // worker_count)
    tokenizer, path = backbone.tokenizer, directory / f"{backbone.source.revision}-{library}"
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, num_hidden_layers=backbone.layer_count, attn_implementation="eager"
    )
    run = _LOADERS[library](model.eval(), tokenizer, path, thread_count)

    def tag_batch(rows):
        return run(dict(tokenizer.pad({"input_ids": rows}, return_tensors="np"))).argmax(2)

    def tag(texts):
        rows = sorted(tokenizer(texts, truncation=True)["input_ids"], key=len)
        with ThreadPoolExecutor(worker_count) as pool:
            return list(pool.map(tag_batch, map(list, batched(rows, batch_size))))

    return tag


def _export_onnx(model, path):
    ids = torch.full((2, 9), 5)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) < ids + 2).long()}
    torch.onnx.export(
        model,
        (),
        path,
        kwargs=inputs,
        input_names=list(inputs),
        dynamic_axes={name: {0: "text", 1: "subword"} for name in inputs},
        opset_version=17,
        dynamo=False,  # ONNX Runtime's optimizer knows this exporter's patterns
    )
    return path


def _load_onnxruntime(model, tokenizer, path, thread_count):
    """Fused operators, and dynamic int8 with one activation scale per batch."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    if not path.exists():
        sizes = model.config.num_attention_heads, model.config.hidden_size
        fused = optimize_model(_export_onnx(model, f"{path}.onnx"), "bert", *sizes).model
        quantize_dynamic(fused, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(thread_count > 1)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, batch)[0]


def _load_openvino(model, tokenizer, path, thread_count):
    """Static int8 from NNCF, with its preset for transformers."""
    import nncf
    import openvino

    core, path = openvino.Core(), path.with_suffix(".xml")
    if not path.exists():
        names = "input_ids", "attention_mask"
        encodings = (tokenizer(text, return_tensors="np") for text in read_primer().texts[:16])
        samples = nncf.Dataset([{name: row[name] for name in names} for row in encodings])
        graph = core.read_model(_export_onnx(model, f"{path}.onnx"))
        graph = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=16)
        openvino.save_model(graph, path)
    streams = {"NUM_STREAMS": str(torch.get_num_threads() // thread_count)}
    compiled, local = core.compile_model(path, "CPU", streams), threading.local()

    def run(batch):
        local.request = getattr(local, "request", None) or compiled.create_infer_request()
        local.request.start_async(batch)
        local.request.wait()
        return local.request.get_output_tensor().data

    return run


def _load_torchao(model, tokenizer, path, thread_count):
    """Dynamic int8 with one activation scale per row, without torch.compile."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model.base_model, Int8DynamicActivationInt8WeightConfig())
    return torch.no_grad()(
        lambda batch: model(**{key: torch.from_numpy(ids) for key, ids in batch.items()}).logits
    )


_LOADERS = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino, "torchao": _load_torchao}


def train_classifier(
    name, corpus, device, *, epoch_count=3, learning_rate=5e-5, batch_size=16, seed=0
):
    """Fine-tune with transformers.Trainer, and return a function from a corpus to [word, tag]
    log-probabilities. Batches hold sentences of similar length, so that little is padding."""
    tagset, tokenizer = (
        TagSet.of(corpus),
        transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True),
    )
    transformers.set_seed(seed)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, num_labels=len(tagset)
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)

    def tokenize(corpus):
        tags, rows = tagset.ids(corpus.tags).clip(0), []
        encodings = tokenizer(
            list(map(list, corpus.sentences())), is_split_into_words=True
        ).encodings
        for start, encoding in zip(corpus.sentence_offsets.tolist(), encodings, strict=False):
            firsts = [None if a == b else b for a, b in pairwise([None, *encoding.word_ids])]
            labels = [-100 if word is None else tags[start + word] for word in firsts]
            words = [start + word for word in firsts if word is not None]
            rows.append({"input_ids": encoding.ids, "labels": labels, "words": words})
        return rows

    @torch.no_grad()
    def predict(corpus):
        log_p, rows = torch.zeros(len(corpus), len(tagset)), tokenize(corpus)
        for first in range(0, len(rows), 16):
            words = [word for row in rows[first : first + 16] for word in row.pop("words")]
            batch = collator(rows[first : first + 16]).to(model.device)
            log_p[words] = (
                model.eval()(**batch).logits[batch["labels"] >= 0].float().log_softmax(1).cpu()
            )
        return log_p

    with TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            learning_rate=learning_rate,
            per_device_train_batch_size=batch_size,
            num_train_epochs=epoch_count,
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length",
            weight_decay=0.01,
            bf16=get_autocast_dtype(device) == torch.bfloat16,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
            seed=seed,
        )
        trainer = transformers.Trainer(model, arguments, collator, tokenize(corpus))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return predict


def run_backbones(encoder, tag_count, batch_size):
    """Return a function that runs the encoder's transformers on texts, in bfloat16 and in sorted
    batches, up to a tag per subword. It pools no words and decodes no spans."""
    parts, device = [], encoder.device
    for backbone in encoder.backbones:
        name = backbone.source.name
        options = {
            "num_hidden_layers": backbone.layer_count,
            "num_labels": tag_count,
            "dtype": torch.bfloat16,
        }
        model = transformers.AutoModelForTokenClassification.from_pretrained(name, **options)
        parts.append((transformers.AutoTokenizer.from_pretrained(name), model.to(device).eval()))

    @torch.inference_mode()
    def tag(texts):
        results = []
        for tokenizer, model in parts:
            rows = sorted(
                (e.ids for e in tokenizer.backend_tokenizer.encode_batch_fast(texts)), key=len
            )
            for first in range(0, len(rows), batch_size):
                batch = rows[first : first + batch_size]
                ids = np.full((len(batch), len(batch[-1])), tokenizer.pad_token_id)
                for row, values in zip(ids, batch, strict=True):
                    row[: len(values)] = values
                ids = torch.from_numpy(ids).to(device, non_blocking=True)
                results.append(
                    model(
                        input_ids=ids, attention_mask=ids != tokenizer.pad_token_id
                    ).logits.argmax(2)
                )
        return [result.cpu() for result in results]

    return tag
