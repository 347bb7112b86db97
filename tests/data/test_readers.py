import bz2
import gzip
import io
import json
import lzma
from pathlib import Path
from random import Random

import pyarrow
import pytest

from ccdd import UserError
from ccdd.data.sources import lines
from ccdd.data.sources.build import make_source
from ccdd.data.sources.files import TableOptions
from ccdd.data.sources.reader import file_rows

DOCUMENTS = ["Café au lait… “hot”", 'He said "no", twice; then left', " indented [MASK]"]
PLAIN = "\n".join(DOCUMENTS) + "\n"
CSV = 'id,text\n1,Café au lait… “hot”\n2,"He said ""no"", twice; then left"\n3, indented [MASK]\n'
FILES = {
    "a.txt": PLAIN,
    "a.tokens": PLAIN,
    "a.jsonl": "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS),
    "a.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2),
    "a.CSV": CSV,
    "declared.csv": "sep=|\ntext|id\n" + "".join(f"{text}|1\n" for text in DOCUMENTS),
    "semicolons.csv": CSV.replace("id,", "id;").replace("1,", "1;").replace("2,", "2;").replace("3,", "3;"),
    "a.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in DOCUMENTS),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("]\n", "]\n \n") + "\n\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip under its plain name": lambda text: gzip.compress(text.encode()),
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_the_way_a_file_was_saved_changes_nothing(name, write, read):
    for way, save in SAVED_AS.items():
        assert read(valid=write(name, save(FILES[name]))) == DOCUMENTS, way
    for suffix, compress in COMPRESSORS.items():
        content = FILES[name].encode()
        in_two_frames = compress(content[:20]) + compress(content[20:])
        assert read(valid=write(name + suffix, in_two_frames)) == DOCUMENTS, suffix
    assert read(valid=write(f"{name}.gz", FILES[name])) == DOCUMENTS  # unpacked by a browser


def test_zstandard_as_pzstd_writes_it(write, read):
    frame = COMPRESSORS[".zst"](PLAIN.encode())
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0" + len(frame).to_bytes(4, "little")
    assert read(valid=write("a.txt.zst", skippable + frame)) == DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_damaged_archive_is_named(name, suffix, write, read):
    whole = COMPRESSORS[suffix](Random(0).randbytes(500).hex().encode())
    for content in (whole[:-30], whole[:12] + bytes(200) + whole[212:]):
        with pytest.raises(UserError, match=rf"{name}{suffix} is damaged"):
            read(valid=write(name + suffix, content))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damage_between_two_streams_does_not_end_the_text_quietly(suffix, write, read):
    first, second = (COMPRESSORS[suffix](text) for text in (b"one\n", Random(0).randbytes(200_000).hex().encode()))
    with pytest.raises(UserError, match="is damaged"):
        read(valid=write(f"a.txt{suffix}", first + b"????" + second[4:]))


@pytest.mark.parametrize("name", ["a.txt", "a.CSV", "a.jsonl"])
def test_windows_1252_is_refused_and_then_read(name, write, read):
    path = write(name, FILES[name].encode("cp1252"))
    with pytest.raises(UserError, match=r"line [12] is not valid UTF-8.*data\.encoding=cp1252"):
        read(valid=path)
    assert read(valid=path, encoding="cp1252") == DOCUMENTS
    assert read(valid=write(name, FILES[name].encode("utf-8-sig")), encoding="cp1252") == DOCUMENTS


def test_a_named_encoding_is_obeyed_although_the_bytes_are_utf8_too(write, read, caplog):
    path = write("a.txt", "模式\n".encode("gbk"))
    assert read(valid=path, encoding="utf-8-sig") == ["ģʽ"] and not caplog.text
    assert read(valid=path, encoding="gbk") == ["模式"]


def test_only_newlines_end_a_line(write, read):
    assert read(valid=write("a.txt", "a\x85b\u2028c\x0cd\n")) == ["a\x85b\u2028c\x0cd"]


def test_parquet_plain_and_compressed(write, read):
    path = write("a.parquet", {"id": range(6), "body": [*DOCUMENTS, None, "", "ends\n"]})
    zipped = write("a.parquet.xz", lzma.compress(Path(path).read_bytes()))
    assert read(valid=path, column="body") == read(valid=zipped, column="body") == [*DOCUMENTS, "ends"]


def test_paragraphs_and_whole_files(write, read):
    path = write("a.txt", "\r\none\r\ntwo\r\n\r\n \r\nthree\r\n\r\n")
    assert read(valid=path, document="paragraph") == ["one\ntwo", "three"]
    assert read(valid=path, document="file") == ["one\ntwo\n\n \nthree"]


def test_table_options(write, read):
    assert read(valid=write("a.csv", 'text,id\r\n"two\r\n\r\nlines",1\r\n')) == ["two\n\nlines"]
    assert read(valid=write("a.csv", 'id, text\n1, "a, b"\nid, text\n2, c\n')) == ["a, b", "c"]
    for content in ("1,a\n2,b\n", '1, a\n2, "b"\n'):
        assert read(valid=write("a.csv", content), header=False, column=2) == ["a", "b"]
    literal = write("a.tsv", 'id\ttext\n1\t"open\n2\tclosed"\n3\t"both"\n')
    assert read(valid=literal) == ['"open', 'closed"', '"both"']
    assert read(valid=write("a.tsv", 'text\n"a ""b"""\n'), quotes=True) == ['a "b"']
    assert read(valid=write("a.dat", '{"body": "a"}\n'), format="jsonl", column="body") == ["a"]
    assert read(valid=write("a.jsonl", '{"q": "2+2", "a": 4}\n'), prompt_column="q", response_column="a") == [
        ("2+2", "4")
    ]
    assert read(train="gone.csv", valid=write("a.txt", "a\n"), column="body") == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "advice", "expected"),
    [
        ("a.csv", "good film;1\nbad film;0\n", "semicolon", ["good film", "bad film"]),
        ("a.csv", "good film;1,5\nbad film;0,5\n", "semicolon", ["good film", "bad film"]),
        ("a.csv", "good, long film\t1\nbad film\t0\n", "tab", ["good, long film", "bad film"]),
        ("a.tsv", "good film,1\nbad film,0\n", "comma", ["good film", "bad film"]),
    ],
)
def test_without_a_header_another_delimiter_is_asked_for(name, content, advice, expected, write, read):
    settings = {"valid": write(name, content), "header": False, "column": 1}
    with pytest.raises(UserError, match=f"set data.delimiter={advice} "):
        read(**settings)
    assert read(**settings, delimiter=advice) == expected


def test_without_a_header_punctuation_is_not_taken_for_a_delimiter(write, read):
    for name, content in (("a.csv", '"a; b",1\n"c; d",0\n'), ("a.tsv", "a; b\t1\nc; d\t0\n")):
        assert read(valid=write(name, content), header=False, column=1) == ["a; b", "c; d"]


@pytest.mark.parametrize(
    ("content", "settings", "enclosed", "literal"),
    [
        (
            'text\n"line one\nline two"\nplain\n',
            {},
            ["line one\nline two", "plain"],
            ['"line one', 'line two"', "plain"],
        ),
        ('"one"\t1\n"two"\t2\n', {"header": False, "column": 1}, ["one", "two"], ['"one"', '"two"']),
    ],
)
def test_quotes_in_a_tsv_file_are_asked_about(content, settings, enclosed, literal, write, read):
    path = write("a.tsv", content)
    with pytest.raises(UserError, match=r"a\.tsv, line [12] has a field in quotes.*data\.quotes=true"):
        read(valid=path, **settings)
    assert read(valid=path, quotes=True, **settings) == enclosed
    assert read(valid=path, quotes=False, **settings) == literal


def test_a_huge_number_in_json_is_no_obstacle(write, read):
    digits = "1" * 5000
    assert read(valid=write("a.jsonl", f'{{"text": "a", "id": {digits}}}\n{{"text": {digits}}}')) == ["a", digits]


PAIRS = {"prompt_column": "q", "response_column": "a"}


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", "", {}, "a.txt is empty"),
        ("a.txt", Random(0).randbytes(4000), {}, "binary data"),
        ("a.txt", Random(0).randbytes(4000), {"encoding": "latin-1"}, "binary data"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "binary data"),
        ("a.txt", "text\n" * 60_000 + "a\0b", {}, "line 60001 holds binary data"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], {}, "not valid UTF-16"),
        ("a.txt", b"%PDF-1.4\n", {}, "binary data"),
        (
            "a.txt",
            "ok\n" + "é" * 6,
            {"max_record_bytes": 10},
            "line 2: the record is longer than 10 bytes.*data.max_record_bytes",
        ),
        ("a.txt", "short\n" * 3, {"max_record_bytes": 10, "document": "file"}, "max_record_bytes"),
        ("a.dat", '{"body": "a"}', {"column": "body"}, "data.format"),
        ("a.txt", "a", PAIRS, "no columns"),
        ("a.csv", CSV, {"column": "body"}, "no column 'body'. It has: 'id', 'text'.* set data.column"),
        ("a.csv", "first sentence\nsecond sentence\n", {}, "data.header=false"),
        ("a.csv", "text,text\na,b\n", {}, "2 columns named"),
        ("a.csv", "id,text\n1,fine\n2,hello, world\n", {}, "line 3 has 3 fields"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', {}, "line 2 is not a valid row"),
        ("a.csv", 'id,text\n1,"open\n' + "2,b\n" * 50, {"max_record_bytes": 50}, "line 2.*never closed"),
        ("a.tsv", 'text\n"a ""b"""\n', {}, "data.quotes=true"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', {}, "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', {}, "line 2 has no column 'text'"),
        ("a.jsonl", '{"text": ["a"]}', {}, "holds a list"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "surrogate"),
        ("a.jsonl", '{"text": "a", "m": ' + "[" * 10**5 + "]" * 10**5 + "}", {}, "line 1 is nested too deeply"),
        ("a.jsonl", "7", {}, "not a JSON object"),
        ("a.parquet", "not a table", {}, "not Parquet"),
        ("a.parquet", {"body": ["a"]}, {}, "It has: 'body'"),
        ("a.parquet", {"text": ["a", "b" * 20]}, {"max_record_bytes": 10}, "row 2: the record is longer"),
        (
            "a.parquet",
            {"text": ["b" * 2**21]},
            {"max_record_bytes": 10},
            "row 1 or another of its row group: the record is longer",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_files_are_refused_with_cause_and_fix(name, content, settings, message, write, read):
    with pytest.raises(UserError, match=message):
        read(valid=write(name, content), **settings)


def test_a_huge_line_is_refused_without_being_read():
    file = io.BytesIO(b"word " * 2_000_000)
    reader = lines.Lines(file, False, Path("a.txt"), b"", "utf-8", 1000)
    next(reader)
    assert "longer than 1000 bytes" in str(reader.take_error())
    assert file.tell() < 100_000


def test_folders_globs_and_lists(tmp_path, write, read):
    for name in ("d/b.txt", "d/a.txt", "d/sub/c.txt", "d/.hidden", "d/README.md", "e.txt"):
        write(name, name)
    write("d/empty.parquet", "")
    folder, single = str(tmp_path / "d"), str(tmp_path / "e.txt")
    assert read(valid=folder) == read(valid=f"{folder}/**/*.txt") == ["d/a.txt", "d/b.txt", "d/sub/c.txt"]
    assert read(valid=[single, f"{folder}/*.txt"]) == ["e.txt", "d/a.txt", "d/b.txt"]
    for again in ([single, folder, single], [folder, f"{folder}/a.txt"]):
        with pytest.raises(UserError, match=r"lists .*\.txt twice"):
            read(valid=again)
    assert read("train", train=folder, valid=f"{folder}/b.txt") == ["d/a.txt", "d/sub/c.txt"]
    with pytest.raises(UserError, match=r"data\.valid: .*missing\.txt does not exist"):
        read(valid=[single, str(tmp_path / "missing.txt")])
    with pytest.raises(UserError, match=r"Set data\.train"):
        read("train", valid=single)


def test_backups_and_system_files_are_left_out_and_named(tmp_path, write, read, caplog):
    write("d/a.jsonl", '{"text": "a"}')
    others = ["a.jsonl.bak", "a.jsonl~", "b.jsonl.crdownload", "desktop.ini", "SHA256SUMS", "~$c.csv"]
    paths = [write(f"d/{name}", "x".encode("utf-16")) for name in others]
    folder = str(tmp_path / "d")
    assert read(valid=folder) == read(valid=f"{folder}/*") == ["a"]
    assert all(name in caplog.text for name in others)
    assert read(valid=paths[0]) == read(valid=f"{folder}/*.bak") == ["x"]
    write("d/download.sh", "wget")
    assert read(valid=folder) == ["a", "wget"]
    assert "Read as plain text, beside tables such as a.jsonl: download.sh" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "id,text,body\n1,,the real text\n"),
        ("b.jsonl", '{"id": 1, "text": null, "body": "the real text"}'),
        ("b.parquet", {"id": [1], "text": [""], "body": ["the real text"]}),
    ],
)
def test_a_table_that_gives_no_text_is_named_before_any_is_read(name, content, write, cache, caplog):
    make_source({"kind": "text", "valid": [write("a.csv", CSV), write(name, content)]}).corpus("valid", 8, cache)
    (warning,) = caplog.messages
    assert warning.endswith(f"{name} gives no text: no row has any under 'text'. Its other columns are: 'id', 'body'.")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.zst", "utf16.txt", "a.jsonl", "a.csv", "bare.csv", "a.parquet"])
def test_reading_continues_from_any_anchor(name, write, cache, monkeypatch):
    monkeypatch.setattr(lines, "ANCHOR_CHARACTERS", 50)
    texts = [f"dócument {number}" for number in range(40)]
    plain = "\r\n\r\n".join(texts)
    content = {
        "a.txt": plain,
        "a.txt.zst": COMPRESSORS[".zst"](plain.encode()),
        "utf16.txt": plain.encode("utf-16"),
        "a.jsonl": "\n".join(json.dumps({"text": text}) for text in texts),
        "a.csv": "text,note\n" + "".join(f'{text},"x\ny"\n' for text in texts),
        "bare.csv": plain,
        "a.parquet": {"text": texts},
    }[name]
    settings = {"header": False, "column": 1} if name == "bare.csv" else {}
    (shard,) = make_source({"kind": "text", "valid": write(name, content), **settings}).shards("valid", cache)
    records = list(shard.read())
    assert [record.text for record in records] == texts
    assert len({record.anchor for record in records}) > 5
    for record in records:
        assert list(shard.read(record.anchor)) == [later for later in records if later.number >= record.anchor.number]


def test_public_corpora(public_data, read):
    reviews = read(valid=str(public_data / "rt_polarity"), encoding="cp1252")
    assert len(reviews) == 2 * 5331
    assert any("…" in review for review in reviews)
    assert len(read(valid=str(public_data / "lm1b" / "*test.tokens"))) == 2500
    assert len(read(valid=str(public_data / "sst2" / "dev.tsv"), column="sentence")) == 872
    assert len(read(valid=str(public_data / "ag_news" / "test.csv"), header=False, column=3)) == 7600
    assert len(read(valid=str(public_data / "gsm8k" / "test.jsonl"), column="question")) == 1319
    path = sorted((public_data / "mrpc").glob("*.tsv"))[0]
    rows = [line.split("\t") for line in path.read_text("utf-8-sig").rstrip("\n").split("\n")]
    assert read(valid=str(path), column=rows[0][3]) == [row[3] for row in rows[1:]]


@pytest.mark.parametrize(
    ("name", "content", "option", "value"),
    [
        ("a.csv", b"text;id|text\none, two;1|a\n", "delimiter", "semicolon"),
        ("a.txt", "one, two".encode("utf-16-le"), "encoding", "utf-16-le"),
    ],
)
def test_what_would_take_a_guess_is_refused_with_the_option_to_set(name, content, option, value, write, read):
    with pytest.raises(UserError, match=f"data.{option}={value}"):
        read(valid=write(name, content))
    assert read(valid=write(name, content), **{option: value}) == ["one, two"]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "id;body\n1;one, two\n", {"column": "body"}),
        ("a.csv", 'price, net;"body"\n1,5;one, two\n', {"column": "body"}),
        ("a.csv", "id\ttext\n1\tone, two\n", {}),
        ("a.tsv", 'id,text\n1,"one, two"\n', {}),
        ("a.csv", "1;2;one, two\n", {"header": False, "column": 3}),
    ],
)
def test_the_wanted_column_settles_the_delimiter(name, content, settings, write, read, caplog):
    assert read(valid=write(name, content), **settings) == ["one, two"] and not caplog.text


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 100\n"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.zst", "a.parquet"])
def test_a_git_lfs_pointer_is_never_read_or_skipped(name, tmp_path, write, read):
    write("d/0.txt", "text")
    for content in (POINTER, POINTER.replace("\n", "\r\n")):
        path = write(f"d/{name}", content)
        with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
            file_rows(path, (), TableOptions())
        with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
            read(valid=str(tmp_path / "d"), bad_records="skip")


def test_a_compressed_git_lfs_pointer_is_refused(write, read):
    with pytest.raises(UserError, match="is a Git LFS pointer"):
        read(valid=write("a.txt.gz", COMPRESSORS[".gz"](POINTER.encode())), bad_records="skip")


@pytest.mark.parametrize("suffix", [".bz2", ".xz"])
def test_a_damaged_later_stream_is_refused_however_short(suffix, write, read):
    first, second = (bytearray(COMPRESSORS[suffix](text)) for text in (b"one\n", b"two\n"))
    assert read(valid=write(f"a.txt{suffix}", bytes(first + second))) == ["one", "two"]
    for place in (0, len(second) // 2):
        second[place] ^= 0xFF
        with pytest.raises(UserError, match=f"a.txt{suffix}"):
            read(valid=write(f"a.txt{suffix}", bytes(first + second)))
        second[place] ^= 0xFF
