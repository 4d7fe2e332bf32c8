import pytest

from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.labels import parse_labels, validate_label

LABELS = {"PER": "People, pets", "Body part": "A limb"}


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "content",
    [
        "PER\tPeople, pets\nBody part\tA limb\n",
        '"PER"\t"People, pets"\n"Body part"\t"A limb"\n',
        '"name","description"\n"PER","People, pets"\n"Body part","A limb"\n',
        'Description,Label,Colour\n"People,\npets",PER,red\nA limb,Body part,blue\n',
        "PER,People, pets\nBody part,A limb\n,\n",
        "PER;People, pets;\nBody part;A limb;\n",
        'PER\t"People,\npets"\nBody part\tA limb\n',
    ],
)
def test_label_files_as_spreadsheets_save_them(write, content):
    assert parse_labels(str(write("labels.csv", content))) == LABELS


def test_quotes_within_a_description_are_text(write):
    path = write("labels.tsv", 'PER\t"Real" people\nLOC\tPlaces\n')
    assert parse_labels(str(path)) == {"PER": '"Real" people', "LOC": "Places"}


def test_unusual_names(write, caplog):
    assert list(parse_labels('Body part, B-cell,",",.')) == ["Body part", "B-cell", ",", "."]
    assert list(parse_labels("B-ALL,T-ALL")) == ["B-ALL", "T-ALL"]
    assert list(parse_labels(str(write("tags.txt", "NN\n,\n:\n''\n")))) == ["NN", ",", ":", "''"]
    assert validate_label(" Body  part ", "A limb") == {"Body part": "A limb"}
    assert not caplog.text
    assert list(parse_labels("disease,Disease")) == ["disease", "Disease"]
    assert "disease and Disease are two labels" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("PER People\nLOC Places\n", "is not a label name"),
        ("person: a human\nplace: a town\n", "is not a label name"),
        ("```\nPER\nLOC\n```\n", "Markdown code fence"),
        ("Here they are\n\n```tsv\nPER\tPeople\n```", "Markdown code fence"),
        ("PER LOC\n", "commas between names"),
        ("B-PER\nB-LOC\n", "B-PER is a tag"),
        ("B-person\nI-person\n", "B-person is a tag"),
    ],
)
def test_lists_that_cannot_be_names(write, content, message):
    with pytest.raises(LeaqiError, match=message):
        parse_labels(str(write("labels.txt", content)))
