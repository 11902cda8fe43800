"""Files as spreadsheets, Windows and pandas leave them."""

import gzip
from contextlib import closing

import pytest

from temper.envs.harbor.task import Task
from temper.envs.rows import patterns
from temper.envs.rows.formats import open_rows
from temper.envs.rows.protocol import BadRow
from temper.errors import InputError
from tests.envs.rows.test_formats import WRITERS, read_all
from tests.support.sandbox import write_task

WESTERN = "Où est le café… « déjà » — 5 € für größere Käse, ação"
BODY = "Who is Bond?,007,film\nOpposite of input?,output,words\nHalf of 3?,1.5,math\n"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_windows_1252_reads_as_utf_8_does(tmp_path, name, pack, caplog):
    rows, path = [{"prompt": "plain", "answer": "1"}, {"prompt": WESTERN, "answer": "é"}], tmp_path / name
    path.write_bytes(WRITERS[name](rows).encode())
    clean = read_all(path)
    assert not caplog.text
    path.write_bytes(pack(WRITERS[name](rows).encode("cp1252")))
    assert read_all(path) == (rows, clean[1])
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет", "cp1251"), ("你好世界", "gbk"), ("アゴスゲ", "shift_jis"), ("안녕", "euc_kr")]
)
def test_another_script_is_not_taken_for_windows_1252(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt,answer\n{text},1\n".encode(encoding))
    with pytest.raises(BadRow, match="save the file as UTF-8"):
        read_all(tmp_path / "a.csv")


@pytest.mark.parametrize("names", ["prompt,answer,topic", "Frage,Antwort,Thema"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "title",
    ["", "Quiz\n", "Quiz,,\n,,\n", "Exported:,2026-01-05\nBy:,Ann\n\n", ",Scoring,\n", '"A title, with; signs"\n\n'],
)
def test_the_header_is_found_under_a_title(tmp_path, names, delimiter, title):
    (tmp_path / "a.csv").write_text(f"{title}{names}\n{BODY}".replace(",", delimiter))
    expected = [dict(zip(names.split(","), line.split(","), strict=True)) for line in BODY.splitlines()]
    assert read_all(tmp_path / "a.csv")[0] == expected
    with closing(open_rows(tmp_path / "a.csv")) as rows:
        assert rows.place(0) == f"line {title.count(chr(10)) + 2}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Exported,2026-01-05\nprompt,answer\na,1\n", [{"prompt": "a", "answer": "1"}]),
        ("Owner,Ann\n\nprompt,answer\na,1\n", [{"prompt": "a", "answer": "1"}]),
        ("Quiz\n\nprompt\na\n", [{"prompt": "a"}]),
        ("Quiz\nprompt\na\n", [{"prompt": "a"}]),
        ("prompt\nHi; there\nOh; well\n", [{"prompt": "Hi; there"}, {"prompt": "Oh; well"}]),
        ("q,a\ninput,output\nup,down\n", [{"q": "input", "a": "output"}, {"q": "up", "a": "down"}]),
        (",q,a\n0,up,down\n1,in,out\n", [{"q": "up", "a": "down"}, {"q": "in", "a": "out"}]),
        (
            "Frage;Zahl\nhalb;0,5\nviertel;0,25\n",
            [{"Frage": "halb", "Zahl": "0,5"}, {"Frage": "viertel", "Zahl": "0,25"}],
        ),
        ("q,a\nup,1\n\ufeffq,a\nin,2\n", [{"q": "up", "a": "1"}, {"q": "in", "a": "2"}]),
        ("q,a,\nup,1\n", [{"q": "up", "a": "1"}]),
    ],
)
def test_no_row_is_taken_for_a_header_and_no_header_for_a_row(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert read_all(tmp_path / "a.csv")[0] == expected


def test_the_letter_case_of_a_header_keeps_the_fingerprint(tmp_path):
    fingerprints = []
    for header in ("prompt,answer,topic", "Prompt,ANSWER,Topic", "answer,prompt,topic"):
        (tmp_path / "a.csv").write_text(f"{header}\n{BODY}")
        fingerprints.append(read_all(tmp_path / "a.csv")[1])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_verls_layout_survives_an_export_to_csv(tmp_path):
    messages = [{"content": "Be brief.\n", "role": "system"}, {"content": "It's 1+1?", "role": "user"}]
    as_numpy_prints = f"[{messages[0]!r}\n {messages[1]!r}]"
    row = {"prompt": messages, "reward_model": {"ground_truth": "007"}, "answer": "[1, 2]"}
    (tmp_path / "a.csv").write_text(WRITERS["a.csv"]([row, row | {"prompt": as_numpy_prints}]))
    assert read_all(tmp_path / "a.csv")[0] == [row, row]


def test_a_pattern_joins_its_files_in_order(tmp_path, monkeypatch):
    (folder := tmp_path / "data [old]").mkdir()
    (folder / "part-2.jsonl").write_text('{"n": "2"}\n')
    (folder / "part-1.csv").write_text("n\n1\n")
    (folder / "part-3.jsonl").touch()
    (folder / ".part-0.jsonl").write_text("junk")
    assert read_all(folder / "*part-*")[0] == read_all(tmp_path / "**" / "part-[12].*")[0] == [{"n": "1"}, {"n": "2"}]
    with closing(open_rows(folder / "part-*")) as rows:
        assert rows.place(1) == "line 1 of part-2.jsonl"
    with pytest.raises(InputError, match="no file matches"):
        open_rows(folder / "*.parquet")
    monkeypatch.setattr(patterns, "MAX_FILES", 2)
    with pytest.raises(InputError, match="matches 3 files, and the limit is 2"):
        open_rows(folder / "part-*")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_task_saved_on_windows_reads_the_same(tmp_path, encoding):
    files = {"instruction.md": f"{WESTERN}\n", "task.toml": "# canary GUID, é\n[Agent]\nTimeout_Sec = 7\n"}
    write_task(tmp_path, files)
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    task = Task.load(tmp_path)
    assert (task.steps[0].instruction, task.steps[0].agent_timeout_s, task.do_not_train) == (f"{WESTERN}\n", 7, True)


@pytest.mark.parametrize(
    ("lines", "prompts"),
    [
        ('"Hello" is in?\tEnglish\n"Ciao"\tItalian\n', ['"Hello" is in?', '"Ciao"']),
        ('"To be\tHamlet\nb\tc\nA nail of 5"\tinch\n', ['"To be', "b", 'A nail of 5"']),
        ('"Say ""hi"""\thi\n"a, b"\t""\n', ['Say "hi"', "a, b"]),
        ('"two\nlines"\ta\n"a\ttab"\tb\n', ["two\nlines", "a\ttab"]),
    ],
)
def test_a_tsv_may_escape_its_quotes_or_not(tmp_path, lines, prompts):
    (tmp_path / "a.tsv").write_text(f"prompt\tanswer\n{lines}")
    assert [row["prompt"] for row in read_all(tmp_path / "a.tsv")[0]] == prompts


def test_the_columns_of_pandas_are_not_taken_for_one_row(tmp_path):
    (tmp_path / "a.json").write_text('{"prompt":{"0":"a","1":"b"},"answer":{"0":"x","1":"y"}}')
    with pytest.raises(InputError, match='orient="records"'):
        open_rows(tmp_path / "a.json")
