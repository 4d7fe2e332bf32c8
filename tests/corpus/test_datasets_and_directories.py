import datasets
import huggingface_hub
import pytest

from leaqi_torch.corpus import ReadOptions, available_splits, read_batches, read_corpus
from leaqi_torch.errors import LeaqiError

NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def make_dataset(word):
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        pos_tags=datasets.List(datasets.ClassLabel(names=["NN", "VB"])),
        ner_tags=datasets.List(datasets.ClassLabel(names=NAMES)),
    )
    columns = {"tokens": [[word, "ran", "off"]], "pos_tags": [[0, 1, 1]], "ner_tags": [[1, 0, -1]]}
    return datasets.Dataset.from_dict(columns, features)


@pytest.fixture
def splits():
    return datasets.DatasetDict(
        train=make_dataset("Al"), validation=make_dataset("Bo"), extra=make_dataset("Cy")
    )


def test_class_labels(tmp_path):
    make_dataset("Al").save_to_disk(tmp_path / "saved")
    make_dataset("Al").to_parquet(tmp_path / "a.parquet")
    for source in (
        make_dataset("Al").with_format("numpy"),
        tmp_path / "saved",
        tmp_path / "a.parquet",
    ):
        corpus = read_corpus(source, split="test")
        assert (corpus.words, corpus.tags) == (["Al", "ran", "off"], ["B-PER", "O", None])
        assert corpus.reading.declared_labels == ("LOC", "PER")
        assert available_splits(source) == set()
    assert read_corpus(corpus) is corpus


def test_another_label_column():
    corpus = read_corpus(make_dataset("Al"), ReadOptions(label_column="pos_tags"))
    assert (corpus.tags, corpus.reading.scheme) == (["NN", "VB", "VB"], "plain")
    with pytest.raises(LeaqiError, match=r"no field 'ner'\. There are: tokens, pos_tags, ner_tags"):
        read_corpus(make_dataset("Al"), ReadOptions(label_column="ner"))


def test_splits(splits, tmp_path):
    splits.save_to_disk(tmp_path / "saved")
    for source in splits, tmp_path / "saved":
        assert available_splits(source) == {"train", "dev"}
        assert read_corpus(source).words[0] == "Al"
        assert read_corpus(source, split="dev").words[0] == "Bo"
        assert read_corpus(source, ReadOptions(split="extra"), split="dev").words[0] == "Cy"
        with pytest.raises(LeaqiError, match=r"no test split.*train, validation, extra"):
            read_batches(source)


def test_hub_id(splits, monkeypatch):
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *key, **_: {("org/ner", "en"): splits}[key]
    )
    assert read_corpus("org/ner", ReadOptions(config="en")).reading.source == "org/ner (train)"
    with pytest.raises(LeaqiError, match="neither a file here nor a data set"):
        read_corpus("org/other")
    with pytest.raises(LeaqiError, match="no such file"):
        read_corpus("trian.conll")


def test_a_repository_with_only_a_script(write):
    with pytest.raises(LeaqiError, match="only a loading script"):
        read_corpus(write("old/old.py", "raise SystemExit").parent)


def test_a_repository_with_configurations(write, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    card = "".join(
        f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("da", "en")
    )
    directory = write("repo/README.md", f"---\nconfigs:\n{card}---\n").parent
    make_dataset("Bo").to_parquet(directory / "da.parquet")
    make_dataset("Al").to_parquet(directory / "en.parquet")
    assert read_corpus(directory, ReadOptions(config="en")).tags == ["B-PER", "O", None]
    with pytest.raises(LeaqiError, match="--config"):
        read_corpus(directory)


def test_damaged_files(write):
    for source in write("a.parquet", "PAR1"), write("saved/state.json", "{").parent:
        with pytest.raises(LeaqiError, match="Cannot read"):
            read_corpus(source)


def test_a_directory_of_splits(write):
    write("c/train.tsv", "Al\tB-PER\n")
    write("c/train-raw.txt", "Some text\n")
    write("c/gazetteer.tsv", "Al\tPER\n")
    directory = write("c/en_dev.tsv", "Bo\tB-PER\n").parent
    assert available_splits(directory) == {"train", "dev"}
    assert [read_corpus(directory, split=s).words for s in ("train", "dev")] == [["Al"], ["Bo"]]


def test_a_directory_of_texts(write):
    write("c/README.txt", "About")
    write("c/a.txt", "One line.\nAnother.")
    write("c/b.txt", "Two")
    directory = write("c/train-strike.txt", "Three").parent
    assert read_corpus(directory).texts == ["One line.\nAnother.", "Two", "Three"]
    write("c/d.csv", "text\nFour\n")
    with pytest.raises(LeaqiError, match=r"mixes \.csv and \.txt"):
        read_corpus(directory)


@pytest.fixture
def hub(splits, monkeypatch):
    """A data set with a script on its main branch. Gives the files of its parquet branch."""

    def load_dataset(name, config=None, *, revision=None, data_dir=None):
        if revision is None:
            raise RuntimeError("Dataset scripts are no longer supported, but found old.py")
        return {("refs/convert/parquet", "en"): splits, ("v2", None): make_dataset("Di")}[
            revision, data_dir
        ]

    files = [".gitattributes", "en/train/0000.parquet"]
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *_, **__: False)
    return files


def test_revisions(hub):
    assert read_corpus("org/old").words[0] == "Al"
    assert read_corpus("org/old@refs/convert/parquet", split="dev").words[0] == "Bo"
    assert read_corpus("org/old@v2").words[0] == "Di"
    hub.append("da/train/0000.parquet")
    assert read_corpus("org/old", ReadOptions(config="en")).words[0] == "Al"
    with pytest.raises(LeaqiError, match="--config: da, en"):
        read_corpus("org/old")
    hub.clear()
    with pytest.raises(LeaqiError, match="only a loading script"):
        read_corpus("org/old")


@pytest.mark.parametrize(("within", "config"), [("", None), ("en/", "en")])
def test_a_tner_directory(write, within, config):
    directory = write("c/c.py", "raise SystemExit").parent
    write("c/dataset/label.json", '{"B-PER": 1, "O": 2, "B-LOC": 0}')
    for name, word in ("train00", "Al"), ("train01", "Bo"), ("valid", "Cy"):
        path = write(f"c/dataset/{within}{name}.json", [{"tokens": [word, "ran"], "tags": [1, 2]}])
    corpus = read_corpus(directory, ReadOptions(config=config))
    assert (corpus.words[::2], corpus.tags) == (["Al", "Bo"], ["B-PER", "O"] * 2)
    assert read_corpus(path).tags == ["B-PER", "O"]


def test_tner_on_the_hub(hub, splits, write, monkeypatch):
    names = write("label.json", '{"B-PER": 1, "O": 2, "B-LOC": 0}')
    splits.clear()
    splits["train"] = datasets.Dataset.from_dict({"tokens": [["Al", "ran"]], "tags": [[1, 2]]})
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *_, **__: True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(names))
    assert read_corpus("tner/old").tags == ["B-PER", "O"]


def test_a_configuration_that_does_not_exist_is_refused(write, tmp_path):
    make_dataset("Al").save_to_disk(tmp_path / "saved")
    for source in tmp_path / "saved", write("c/train.tsv", "Al\tO\n").parent:
        with pytest.raises(LeaqiError, match="has no configuration"):
            read_corpus(source, ReadOptions(config="x.yaml"))
