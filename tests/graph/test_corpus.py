import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jepa_readability.graph.papers.corpus import Claim, Paper, read_corpus
from jepa_readability.runtime.errors import InputError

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


def joined(first, second):
    """Two exports end to end, each with a byte-order mark."""
    halves = first(records()[:16]), second(records()[16:])
    return lambda path: path.write_bytes(b"".join(half.encode("utf-8-sig") for half in halves))


def as_csv(rows, order=slice(None), **options):
    return table(rows).iloc[:, order].to_csv(index=False, **options)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def by_id(**options):
    papers = {row.pop("id"): row for row in records()}
    return lambda path: path.write_text(json.dumps(papers, **options))


def far_off_date(column):
    dates = pa.array([2**31 - 1] * 32, pa.date32())
    papers = pa.Table.from_pylist([{k: v for k, v in r.items() if k != column} for r in records()])
    return lambda path: pq.write_table(papers.append_column(column, dates), path)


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
    "joined.csv": joined(as_csv, as_csv),
    "joined_swapped.csv": joined(as_csv, lambda rows: as_csv(rows, [0, 1, 2, 3, 5, 4, 6])),
    "joined_reversed.csv": joined(
        as_csv, lambda rows: as_csv(rows, slice(None, None, -1), quoting=csv.QUOTE_ALL)
    ),
    "joined_renamed.csv": joined(as_csv, lambda rows: table(rows).rename(columns=AUTHORS).to_csv()),
    "joined.jsonl": joined(as_lines, as_lines),
    "joined.json": joined(json.dumps, json.dumps),
    "by_id.json": by_id(),
    "by_id_indented.json": by_id(indent=2),
    "by_row.json": lambda path: pd.DataFrame(records()).to_json(path, orient="index"),
    "by_column.json": lambda path: pd.DataFrame(records()).to_json(path),
    "wrapped.json": lambda path: path.write_text(json.dumps({"count": 32, "papers": records()})),
    "far_off_date.parquet": far_off_date("published"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_papers(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_corpus(tmp_path / name).papers == EXPECTED


def test_a_tsv_cell_may_start_with_a_quoted_word(tmp_path):
    methods = ['"Burn-out" in nurses', '"A" and "B"', '"Usual care", then a 5" screen', "Plain"] * 8
    lines = [f"p{i}\t{method}\t{method}\tIt is.\n" for i, method in enumerate(methods)]
    (tmp_path / "bare.tsv").write_text("id\tmethod\tresult\tclaims\n" + "".join(lines))
    rows = [row | {"method": m, "result": m} for row, m in zip(records(), methods, strict=True)]
    table(rows).to_csv(tmp_path / "quoted.tsv", sep="\t")
    for name in ("bare.tsv", "quoted.tsv"):
        papers = read_corpus(tmp_path / name).papers
        assert [p.method for p in papers] == [p.result for p in papers] == methods


def test_an_id_may_have_any_number_of_digits(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines(records()).replace('"p0"', "7" * 5000))
    assert read_corpus(tmp_path / "a.jsonl").papers[0].id == "7" * 5000


def test_what_is_not_used_is_named(tmp_path, warned):
    rows = records()
    table(rows).to_csv(tmp_path / "clean.csv")
    read_corpus(tmp_path / "clean.csv")
    assert not warned
    rows[3]["claims"][0]["evidence"] = ["Seen"]
    rows[5]["abstract"] = "Words"
    assert read_corpus(jsonl(tmp_path / "a.jsonl", rows)).papers == EXPECTED
    columns, claims = warned
    assert "a.jsonl: abstract." in columns
    assert "a.jsonl: evidence." in claims and "supporting_evidence" in claims


def test_two_spellings_of_a_field_are_pointed_out(tmp_path, warned):
    rows = records()
    rows[0]["field"], rows[1]["field"] = "CARE", "Surgery"
    read_corpus(jsonl(tmp_path / "a.jsonl", rows))
    assert "hard pools: CARE, Care. Give" in " ".join(warned)


def test_a_far_off_date_in_a_used_column_is_refused(tmp_path):
    far_off_date("title")(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="columns as text"):
        read_corpus(tmp_path / "a.parquet")


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_endless_nesting_is_refused(tmp_path, in_a_cell):
    claims = '[{"a":' * 50_000 + "1" + "}]" * 50_000
    cell = json.dumps(claims) if in_a_cell else claims
    (tmp_path / "a.jsonl").write_text(f'{{"id": 1}}\n{{"id": 2, "claims": {cell}}}\n')
    with pytest.raises(InputError, match=r"line 2: .*(nested too deeply|is broken)"):
        read_corpus(tmp_path / "a.jsonl")


def test_other_column_names(tmp_path):
    path = tmp_path / "papers.csv"
    table(records()).rename(columns={"id": "DOI", "method": "Study design"}).to_csv(path)
    assert read_corpus(path, columns={"id": "doi", "method": "Study design"}).papers == EXPECTED
    with pytest.raises(InputError, match=r"`columns=\{'id': 'NAME'\}`"):
        read_corpus(path)
    with pytest.raises(InputError, match="'method': 'NAME'"):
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
        ({"Method": "Another"}, "'Method' is there twice"),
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
        ("a.json", b'[\n{"id": 1},\n{"id": 2}\n', "line 3: not valid JSON"),
        ("a.json", b'{"p": {"method": "a"}, "p": {"method": "b"}}', "'p' has two values"),
        ("a.tsv", b'id\tclaims\n1\t"[""cut"", ""off', "line 2: unexpected end"),
        ("a.csv", b'id,method\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", b'id,method\n1,a\n2,"b\n3,c\n', "line 3: unexpected end"),
        ("a.csv", b"id,Method,method\n1,a,b\n", "repeats a column"),
        ("a.csv", "id,method\n1,é".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"", "holds no papers"),
        ("a.csv", b"id,method,result,claims\n1,a,b,c\n", "needs at least 30"),
        ("a.parquet", b"PAR1 cut off", "cut off or damaged"),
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
