"""Plain text that is more than a document on each line: molecules, sequences, and documents between markers."""

import gzip

import pytest

from ccdd.common.errors import warn_once
from ccdd.data.sources import lines
from ccdd.data.sources.build import make_source

MOLECULES = ["CCO", "CC(=O)[O-].[Na+]", "C", "c1ccccc1Cl"]
STORIES = ["A fox ran.\nIt fell.", "A crow flew.\n\nIt sang."]


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.smi", "smiles name\n", "{} an odd name"),
        ("a.smi", "SMILES\n", "{}"),
        ("a.smi", "# made up\nStructure ID\n", "{} No1"),
        ("a.SMILES", "", "{}\t101"),
        ("a.smi.gz", '"canonical_smiles","logP"\r\n', '"{}",1.5\r'),
        ("a.ism", "zinc_id smiles\n", "C12 {}"),
        ("a.smi", "name\tSMILES\n", "some acid\t{}"),
        ("a.smi", "", "ZINC01 {}"),
        ("a.smi", "Canonical SMILES\tName\n", "{}\tCS"),
        ("a.smi", "SMILES(canonical);Name\n", "{};water"),
        ("a.txt", "smiles name\n", "{} water"),
        ("a.dat", "", "{} 7"),
    ],
)
def test_only_the_molecules_are_read(name, header, line, write, read, caplog):
    content = (header + "".join(line.format(molecule) + "\n" for molecule in MOLECULES)).encode()
    path = write(name, gzip.compress(content) if name.endswith(".gz") else content)
    assert read(valid=path) == MOLECULES and "Only its molecules are read" in caplog.text
    assert read(valid=path, document="line") == content.decode().splitlines()


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("a.smi", [*MOLECULES, "CC(X", "CC.O>>CCO"]),
        ("a.smi", ["C C O", "C C ( = O ) Cl"]),
        ("a.txt", ["I sing", "No way", "So be it", "CC me", "On it"]),
        ("a.txt", ["She smiles", "So he smiles"]),
        ("a.txt", ["> Are you there?", "Indeed", "> Good."]),
        ("a.fa", ["سلام", "> دنیا"]),
        ("a.txt", ["The token <|endoftext|> ends a text.", "Write `<|endoftext|>` there.", "<s>old</s>"]),
    ],
)
def test_other_lines_are_read_whole(name, texts, write, read, caplog):
    assert read(valid=write(name, "\n".join(texts))) == texts and not caplog.text


@pytest.mark.parametrize("name", ["a.fasta", "a.faa", "a.txt"])
def test_a_sequence_is_one_document(name, write, read):
    content = ";a comment\r\n>one made up\r\nMKTAYW\r\nNPQ \r\n\r\n>empty\r\n>two\r\nMGG\r\n\r\nTTV"
    assert read(valid=write(name, content)) == ["MKTAYWNPQ", "MGGTTV"]


def test_a_name_without_a_molecule_is_left_out(write, read):
    assert read(valid=write("a.smi", "CCO\tone\n\ttwo\n\tCCN\tthree\n")) == ["CCO", "CCN"]


def test_a_fastq_file_gives_its_sequences(write, read):
    content = "@one\r\nACGT\r\n+\r\nCCCA\r\n@two\r\nGGN\r\n+two\r\n@@#\r\n"
    assert read(valid=write("a.fq", content)) == ["ACGT", "GGN"]


@pytest.mark.parametrize(
    "form",
    ["{} <eos>\n", "{}\n<|endoftext|>\n", "{} <|endoftext|>\n\n", "<|startoftext|>{}<|endoftext|>", "{}\n</s>\n"],
)
def test_a_marker_ends_a_document(form, write, read, caplog):
    path = write("a.txt", "".join(map(form.format, STORIES)))
    assert read(valid=path) == STORIES and "is left out" in caplog.text
    assert read(valid=path, document="line") == ["A fox ran.", "It fell.", "A crow flew.", "It sang."]


def test_markers_can_be_kept(write, read):
    for path in (write("a.txt", "A.<|endoftext|>\n"), write("a.jsonl", '{"text": "A.<|endoftext|>"}')):
        assert read(valid=path, markers=False) == ["A.<|endoftext|>"]


def test_a_marker_in_a_table_is_not_learnt(write, read):
    path = write("a.parquet", {"text": ["One.<|endoftext|>\n", "<|endoftext|>", "Two.<|endoftext|>Three."]})
    assert read(valid=path) == ["One.", "Two.\n\nThree."]


@pytest.mark.parametrize("form", [">name\nMKTAYW\nA{}\n", "A\nB{}<|endoftext|>\nC.<|endoftext|>D\n", "CCO{} name\n"])
def test_reading_continues_from_any_anchor(form, write, cache, monkeypatch):
    monkeypatch.setattr(lines, "ANCHOR_CHARACTERS", 30)
    path = write("a.txt", "".join(form.format("C" * count) for count in range(20)))
    (shard,) = make_source({"kind": "text", "valid": path}).shards("valid", cache)
    records = list(shard.read())
    assert len({record.anchor for record in records}) > 5
    for record in records:
        assert list(shard.read(record.anchor)) == [later for later in records if later.number >= record.anchor.number]
