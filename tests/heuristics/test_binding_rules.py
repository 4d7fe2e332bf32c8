import json
import pickle
import socket
from dataclasses import replace

import pytest

from leaqi_torch.corpus import Corpus, TagSet, corpus_from_texts
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import BindingRules, Regexes, from_json, relabelled, to_json
from leaqi_torch.heuristics.rules import apply_rules


def find_texts(pattern, text):
    return [span.text for span in BindingRules([(pattern, "X")]).find_spans([text])[0]]


@pytest.mark.parametrize(
    ("name", "marked_text"),
    [
        ("email", "Write to «Ana.Orr@Example.COM». Or <«o'neil+news@mail.example.co.uk»>."),
        ("email", "see...«zoë@bücher.example», mailto:«ana@corp.local», 请发到«a@example.org»谢谢"),
        ("email", "logo@2x.png, @ana, ana@home, lodash@4.17.21, ana@-x.example"),
        (
            "url",
            "See «https://example.org/a_(b)?c=1#d». (Or «www.example.org/x»), «FTP://a.example»",
        ),
        ("url", "见«https://example.org/a»，地点在杭州。«https://example.org/wiki/杭州»。"),
        ("url", "«https://ana:secret@example.org:8443/» and «https://example.org»에서"),
        ("url", "«http://a.example»,«http://b.example» [c](«http://c.example/x»)"),
        ("url", "main.py, README.md, ana@www.example.org, http:// and awww.nice"),
        ("ip", "From «10.1.2.3». To «192.0.2.7»:8080, «2001:db8::1», [«fe80::1»]:22 and «::1»"),
        ("ip", "1.2.3.4.5, v1.2.3.4, version 1.2.3.4, 300.1.2.3, 10:30:15, x[1::2], Face::add"),
        ("phone", "Call «+44 20 7946 0958», «+41 (0)44 668 18 00» or «(202) 555-0143 ext. 12»."),
        ("phone", "«+1 202 555 0143» 7 days a week, «1-800-555-0199», «202.555.0143»"),
        ("phone", "2025550143, 078-05-1120, 2024-10-01, +48.85837012, 120 340 1500, +44 20"),
        ("phone:GB,de", "«020 7946 0958», «030 901820» and «+1 202 555 0143», not 3.0901820"),
        ("card", "«4111 1111 1111 1111» 12/29, «3782-822463-10005», 2024 «5555555555554444»."),
        ("card", "4111111111111112, IMEI 490154203237518, 1700000000004, 0.4111111111111111"),
        ("iban", "«DE89 3704 0044 0532 0130 00» and «gb82west12345698765432»."),
        ("iban", "Pay «BE68 5390 0754 7034» with care, not DE88 3704 0044 0532 0130 00"),
    ],
)
def test_builtin_rules_find_exactly_the_marked_spans(name, marked_text, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    text = marked_text.replace("«", "").replace("»", "")
    expected = [part.split("»")[0] for part in marked_text.split("«")[1:]]
    assert find_texts(f"builtin:{name}", text) == expected


@pytest.mark.parametrize("pattern", ["builtin:mail", "builtin:phone:UK", "builtin:card:GB"])
def test_unknown_builtin_rules_are_rejected(pattern):
    with pytest.raises(LeaqiError, match="Choose one of email, url"):
        BindingRules([(pattern, "X")])


def test_matches_are_exact_disjoint_and_cross_sentence_ends():
    rules = BindingRules([(r"\d+", "N"), (r"mg\b", "UNIT"), (r"Apt\. \d+\. B\s*", "FLAT")])
    spans = rules.find_spans(["", "🚲 250mg to Apt. 4. B \n"])
    assert [[span[:4] for span in record] for record in spans] == [
        [],
        [(2, 5, "N", "250"), (5, 7, "UNIT", "mg"), (11, 20, "FLAT", "Apt. 4. B")],
    ]


def test_the_regex_timeout_applies(monkeypatch):
    monkeypatch.setattr("leaqi_torch.heuristics.patterns.REGEX_TIMEOUT", 0.05)
    with pytest.raises(LeaqiError, match="exceeded its timeout"):
        find_texts("(a|aa)+$", "a" * 60 + "!")


def test_rules_are_saved_pickled_and_relabelled():
    rules = BindingRules([("builtin:ip", "A"), ("x", "B"), ("y", "C")])
    changed = relabelled(rules, Relabelling({"A": "B", "B": "A", "C": None}), TagSet(rules.labels))
    loaded = pickle.loads(pickle.dumps(from_json(json.loads(json.dumps(to_json(changed))))))
    assert to_json(loaded) == {"kind": "rule", "rules": [["builtin:ip", "B"], ["x", "A"]]}
    assert [span.label for span in loaded.find_spans(["10.1.2.3 x y"])[0]] == ["B", "A"]


def test_only_binding_rules_of_known_labels_fix_tags():
    tagset = TagSet(("A", "B"))
    heuristics = [
        Regexes([("to", "A")]),
        BindingRules([("New York", "A"), ("New York now", "DROPPED")]),
        BindingRules([("Bonn", "B")]),
    ]
    corpus, ids = apply_rules(heuristics, corpus_from_texts(["", "Bonn to New York now"]), tagset)
    assert tagset.names(ids) == ["B-B", None, "B-A", "I-A", None]
    assert heuristics[2].tag(corpus, tagset) == ["B-B", None, None, None, None]


def test_words_are_split_at_the_matches():
    tagset, rules = TagSet(("A", "B")), BindingRules([("mg", "A"), ("builtin:email", "B")])
    text = "Send 250mg to Ana.Orr@Example.COM"
    corpus, ids = apply_rules([rules], corpus_from_texts([text]), tagset)
    assert corpus.words[:3] == ["Send", "250", "mg"]
    spans = replace(corpus, tags=tagset.names(ids)).extract_spans(tagset)[0]
    assert [span.text for span in spans] == ["mg", "Ana.Orr@Example.COM"]


def test_rules_fix_each_word_under_plain_tags():
    tagset, corpus = TagSet(("NUM",), spans=False), Corpus.from_sentences([["1", "2", "go"]])
    _, ids = apply_rules([BindingRules([(r"\d \d", "NUM")])], corpus, tagset)
    assert tagset.names(ids) == ["NUM", "NUM", None]
