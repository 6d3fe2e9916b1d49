import csv
import json

import pandas as pd
import pytest

from jepa_readability.errors import InputError
from jepa_readability.graph.corpus import Claim, Paper, read_corpus

AUTHORS = {
    "id": "openalex_id",
    "title": "summary_title",
    "summary": "executive_summary",
    "field": "field_subfield",
    "method": "methodological_details",
    "result": "key_results",
}


def records(count=32):
    return [
        {
            "id": f"p{i}",
            "title": f"Étude {i}",
            "summary": 'It says; "this",\nand more.' if i else None,
            "field": "Care",
            "method": f"Method {i}",
            "result": "[18F]FDG uptake fell",
            "claims": [
                {"description": "Plain."},
                {
                    "description": "It's so.",
                    "supporting_evidence": ["One", "Two"],
                    "contradicting_evidence": ["None"],
                    "implications": ["Then"],
                },
            ],
        }
        for i in range(count)
    ]


CLAIMS = (Claim("Plain."), Claim("It's so.", ("One", "Two"), ("None",), ("Then",)))
EXPECTED = tuple(
    Paper(
        f"p{i}",
        f"Étude {i}" + ' It says; "this", and more.' * bool(i),
        "Care",
        f"Method {i}",
        "[18F]FDG uptake fell",
        CLAIMS,
    )
    for i in range(32)
)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def table(rows):
    return pd.DataFrame(rows).assign(claims=lambda frame: frame.claims.map(json.dumps))


def windows_lines(path):
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in records())
    path.write_bytes(text.encode("utf-8-sig"))


def spreadsheet(path):
    text = table(records()).rename(columns=str.title).to_csv(sep=";", na_rep="NULL", index=False)
    path.write_bytes(f"Our papers;;\n\n{text};;;;;;\n".replace("\n", "\r\n").encode("utf-8-sig"))


WRITERS = {
    "clean.jsonl": lambda path: jsonl(path, records()),
    "windows.jsonl": windows_lines,
    "array.json": lambda path: path.write_text(json.dumps(records(), indent=2)),
    "lines.json": lambda path: jsonl(path, records()),
    "clean.csv": lambda path: table(records()).to_csv(path, index=False),
    "pandas.csv": lambda path: pd.DataFrame(records()).to_csv(path),
    "tabs.tsv": lambda path: table(records()).to_csv(path, sep="\t", quoting=csv.QUOTE_ALL),
    "SPREADSHEET.CSV": spreadsheet,
    "nested.parquet": lambda path: pd.DataFrame(records()).to_parquet(path),
    "authors.parquet": lambda path: table(records()).rename(columns=AUTHORS).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_papers(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_corpus(tmp_path / name).papers == EXPECTED


def test_other_column_names(tmp_path):
    path = tmp_path / "papers.csv"
    table(records()).rename(columns={"id": "DOI", "method": "Study design"}).to_csv(path)
    assert read_corpus(path, columns={"id": "doi", "method": "Study design"}).papers == EXPECTED
    with pytest.raises(InputError, match="--columns=id=NAME"):
        read_corpus(path)
    with pytest.raises(InputError, match="--columns=method=NAME"):
        read_corpus(path, columns={"id": "doi"})
    with pytest.raises(InputError, match="no column is named journal"):
        read_corpus(path, columns={"id": "doi", "method": "Study design", "field": "journal"})


def test_papers_that_lack_an_aspect_are_counted(tmp_path):
    rows = records(35)
    rows[32] |= {"method": " ", "claims": []}
    rows[33] |= {"claims": "[null]"}
    del rows[34]["result"]
    corpus = read_corpus(jsonl(tmp_path / "papers.jsonl", rows))
    assert corpus.papers == EXPECTED
    assert (corpus.left_out, corpus.lacking) == (3, {"claim": 2, "method": 1, "result": 1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "p1"}, "the id 'p1' is also on line 2"),
        ({"id": None}, "no id"),
        ({"claims": '["cut off'}, "starts as a list but is broken"),
        ({"claims": "['as NumPy'\n 'prints it']"}, "starts as a list but is broken"),
        ({"claims": [{"text": "x"}]}, "needs a `description`"),
        ({"method": {"a": 1}}, "method must be text"),
        ({"claims": ["x"] * 1000}, "1,003 nodes"),
    ],
)
def test_a_broken_record_is_named_by_its_line(tmp_path, change, message):
    rows = records()
    rows[4] |= change
    with pytest.raises(InputError, match=f"line 5: .*{message}"):
        read_corpus(jsonl(tmp_path / "papers.jsonl", rows))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"id": 1}\n\n{"id": 2,\n', "line 3: not valid JSON"),
        ("a.json", b'[\n{"id": 1},\n\n{"id": 1.0}]', "line 4: the id '1' is also on line 2"),
        ("a.json", b'[\n{"id": 1},\n7]', "line 3: a paper must be an object"),
        ("a.json", b'[\n{"id": 1},\n{"id"', "line 3: not valid JSON"),
        ("a.csv", b'id,method\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", b'id,method\n1,a\n2,"b\n3,c\n', "line 3: unexpected end"),
        ("a.csv", b"id,Method,method\n1,a,b\n", "repeats a column"),
        ("a.csv", "id,method\n1,é".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"", "holds no papers"),
        ("a.csv", b"id,method,result,claims\n1,a,b,c\n", "needs at least 30"),
        ("a.parquet", b"PAR1 cut off", "not a whole Parquet file"),
        ("a.xlsx", b"", "Can't tell the format"),
    ],
)
def test_a_broken_file_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path / name)


def test_splits_cover_the_papers_and_ignore_their_order(tmp_path):
    def ids(rows):
        corpus = read_corpus(jsonl(tmp_path / "papers.jsonl", rows))
        return [[corpus.papers[i].id for i in part] for part in corpus.splits.values()]

    parts = ids(records(50))
    assert list(map(len, parts)) == [35, 5, 10]
    assert len(set().union(*parts)) == 50
    assert ids(records(50)[::-1]) == parts
