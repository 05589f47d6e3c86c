import json
import unicodedata

import pytest
from picture_files import greys, named, write_files

from gan_ddp import UserError, load_dataset
from gan_ddp.data.sources.labels.tables import parse_table

IMAGES = {"a.png": 10, "more/b c.png": 20, unicodedata.normalize("NFD", "été.png"): 30}
EXPECTED = {10: "cat", 20: "dog", 30: "café"}
CSV = "file_name,label\na.png,cat\nmore/b c.png,dog\nété.png,café\n"
JSONL = "".join('{{"file_name": "{}", "label": "{}"}}\n'.format(*line.split(",")) for line in CSV.splitlines()[1:])

SAME_AS_CLEAN = {
    "clean": CSV,
    "byte-order mark and CRLF": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CSV.encode("utf-16-le"),
    "big-endian UTF-16 without a mark": CSV.encode("utf-16-be"),
    "UTF-32": CSV.encode("utf-32"),
    "Windows-1252": CSV.encode("cp1252"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";"),
    "title and empty rows": "Pets, 2024\n\n" + CSV.replace("\n", "\n,\n\n"),
    "header in another case": CSV.replace("file_name,label", "File Name,LABEL"),
    "spaces and quotes": CSV.replace(",", ' , "').replace("\n", '"\n'),
    "other columns first": "".join(f"{number},{line},\n" for number, line in enumerate(CSV.splitlines())),
    "Windows paths": CSV.replace("more/", ".\\more\\").replace("a.png", "C:\\pets\\A.PNG"),
    "bare names": CSV.replace("more/", "").replace("a.png", "a"),
    "pasted twice": CSV + CSV,
}


def read_table(*arguments):
    return parse_table(*arguments).rows


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_csv_as_people_save_it(tmp_path, variant, capsys):
    assert named(load_dataset(write_files(tmp_path, IMAGES | {"metadata.csv": SAME_AS_CLEAN[variant]}), 4)) == EXPECTED
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("text", [JSONL, "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("label", "Label")])
def test_jsonl(tmp_path, text):
    assert named(load_dataset(write_files(tmp_path, IMAGES | {"Metadata.jsonl": text}), 4)) == EXPECTED


def labels_read_back(labels, encoding):
    rows = "".join(f"img_{number:04d}.jpg,{label}\n" for number, label in enumerate(labels))
    return [row.label for row in read_table("metadata.csv", f"file_name,label\n{rows}".encode(encoding), None)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("name", ["thé", "niño", "árbol", "Émile", "maçã", "lunedì", "Signý", "bœuf", "Käse", "5€"])
def test_one_accented_name_is_not_taken_for_another_script(name, encoding):
    for labels in ([name, "horse"], ["cat", name, "dog"] * 10):
        assert labels_read_back(labels, encoding) == labels


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(["кошка", "собака"], "cp1251"), (["汽车", "飞机", "房子"], "gbk"), (["cat"] * 20_000 + ["café"], "cp1252")],
    ids=["Windows-1251", "GBK", "an accent far down"],
)
def test_windows_code_pages(labels, encoding):
    assert labels_read_back(labels, encoding) == labels


def test_a_superscript_does_not_make_a_western_file_nordic():
    labels = ["m²", "avión", "créée", "Signý", "Málaga", "thé", "20°C", "©2020", "Käse", "dog", "éléphant", "cat"]
    assert labels_read_back(labels, "cp1252") == labels


def test_a_guessed_code_page_is_stated_with_a_name_to_check_it_by(tmp_path, capsys):
    write_files(tmp_path, IMAGES | {"metadata.csv": CSV.encode("cp1252")})
    for _ in range(2):
        load_dataset(tmp_path, 4)
        assert "read as cp1252, with names such as 'café' (data.args.encoding" in capsys.readouterr().err


def test_a_dos_end_of_file_mark_is_not_taken_for_binary_content():
    assert read_table("metadata.csv", b"file_name,label\r\na.png,cat\r\n\x1a", None)[0].label == "cat"


def test_numbers_are_class_indices_however_they_are_spelt(tmp_path):
    text = CSV.replace(",", ";").replace("cat", "10.0").replace("dog", "2,0").replace("café", "1.00E+00")
    data = load_dataset(write_files(tmp_path, IMAGES | {"metadata.csv": text}), 4)
    assert {int(image[0, 0, 0]): label for image, label in data} == {10: 10, 20: 2, 30: 1}


@pytest.mark.parametrize(
    "labels", [["007", "07", "7"], ["x²", "x2", "x₂"], ["1", "①", "¹"], ["-01", "-1", "01.0"], ["Ⅳ", "IV", "ﬁ"]]
)
@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_labels_that_are_written_apart_stay_apart(tmp_path, labels, name, capsys):
    text = CSV if name.endswith("csv") else JSONL
    for old, new in zip(EXPECTED.values(), labels, strict=True):
        text = text.replace(old, new)
    data = load_dataset(write_files(tmp_path, IMAGES | {name: text}), 4)
    assert named(data) == dict(zip(EXPECTED, labels, strict=True)) and len(data.class_names) == 3
    assert "look alike" in capsys.readouterr().err


def test_full_width_and_invisible_characters_do_not_make_a_class():
    labels = ["\uff43\uff41\uff54", "cat\0", "\u200bcat", "\uff17", "\ud800"]
    text = "".join(json.dumps({"file_name": "a.png", "label": label}) for label in labels)
    assert [row.label for row in read_table("metadata.jsonl", text.encode(), None)] == ["cat"] * 3 + [7, "\\ud800"]


def test_two_spellings_of_one_number_are_named(tmp_path, capsys):
    text = CSV.replace("cat", "1").replace("dog", "1.0").replace("café", "0")
    assert load_dataset(write_files(tmp_path, IMAGES | {"metadata.csv": text}), 4).class_names == ["0", "1"]
    assert "'1' and '1.0' are the same number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ('a.png,cat,\nb.png,"dog,\nc.png,eel,\n', 3),
        ('a.png,cat,\nb.png,"dog', 3),
        ('a,"cat,\nb,dog,\nc,"eel",\n', 2),
        ('"a.png,cat,\n"b.png",dog,\n', 2),
        ('a.png,cat,"12 inches\nb.png,dog,3"\n', 2),
        ('a.png,cat,"Two\nlines"\nb.png,"dog,\n' + "c.png,eel,\n" * 20_000, 4),
    ],
    ids=["open", "last row", "closed by a later one", "file name", "another column", "long file"],
)
def test_an_unclosed_quote_stops_with_its_line(rows, line):
    with pytest.raises(UserError, match=f"line {line}: a quote is opened and never closed"):
        read_table("metadata.csv", f"file_name,label,text\n{rows}".encode(), None)


def test_a_quoted_cell_may_span_lines():
    text = 'file_name,label,text\na.png,"big\ncat","One, two,\nthree, four"\nb.png,12" dog,"Five"'
    assert [row.label for row in read_table("metadata.csv", text.encode(), None)] == ["big cat", '12" dog']


def test_an_encoding_can_be_given(tmp_path):
    files = {"a.png": 100, "metadata.csv": "file_name,label\na.png,ねこ".encode("shift_jis")}
    assert load_dataset(write_files(tmp_path, files), 4, args={"encoding": "shift_jis"}).class_names == ["ねこ"]
    for encoding, message in {"klingon": "Unknown data.args.encoding", "utf-8": "Save it as UTF-8"}.items():
        with pytest.raises(UserError, match=message):
            load_dataset(tmp_path, 4, args={"encoding": encoding})


def test_each_folder_may_have_its_own_file(tmp_path):
    files = {"x/a.png": 1, "x/metadata.csv": "file_name,label\na.png,p", "y/a.png": 2}
    write_files(tmp_path, files | {"y/metadata.csv": "file_name,label\na.png,q"})
    assert named(load_dataset(tmp_path, 4)) == {1: "p", 2: "q"}


def test_gaps_and_likely_typos_are_named(tmp_path, capsys):
    text = "file_name,label\na.png,cat\ngone.png,dog\nété.png,Cat.\n"
    assert named(load_dataset(write_files(tmp_path, IMAGES | {"metadata.csv": text}), 4)) == {10: "cat", 30: "Cat."}
    report = capsys.readouterr().err
    assert "more/b c.png: it has no label" in report and "line 3: 'gone.png'" in report
    assert "'Cat.' and 'cat' look alike" in report


@pytest.mark.parametrize("label", ["0.5", "[0.1, 0.9]"])
def test_continuous_labels_are_not_classes(tmp_path, label, capsys):
    data = load_dataset(write_files(tmp_path, IMAGES | {"dataset.json": f'{{"labels": [["a.png", {label}]]}}'}), 4)
    assert len(data) == 3 and data.class_names == [] and "entry 1" in capsys.readouterr().err


def test_another_column_can_be_the_label(tmp_path):
    write_files(tmp_path, IMAGES | {"metadata.csv": CSV.replace("label", "Species")})
    assert load_dataset(tmp_path, 4).class_names == []
    assert named(load_dataset(tmp_path, 4, args={"label_column": "species"})) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", "", "no header"),
        ("metadata.csv", bytes(range(256)), "Save it as UTF-8"),
        ("metadata.csv", "file_name,label\n", "no rows"),
        (
            "metadata.csv",
            CSV + "a.png,dog\n",
            r"both 'cat' \(metadata.csv, line 2\) and 'dog' \(metadata.csv, line 5\)",
        ),
        ("metadata.csv", CSV + "a.png,cat,tabby\n", "line 5 has more cells"),
        ("metadata.csv", "file_name,label,Label\n", "two 'label' columns"),
        ("metadata.csv", "file_name,label\nz.png,cat\n", "No row names an image"),
        ("metadata.jsonl", JSONL + "{oops}", "line 4 is not valid JSON"),
        ("dataset.json", '{"labels": [1, 2]}', "pairs"),
    ],
)
def test_ambiguous_files_are_refused_unless_labels_are_off(tmp_path, name, text, message):
    write_files(tmp_path, IMAGES | {name: text})
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, 4)
    assert sorted(greys(load_dataset(tmp_path, 4, args={"labels": False}))) == [10, 20, 30]


def test_fractions_are_no_classes_unless_few_recur_or_their_column_is_named(tmp_path):
    def classes(values, **args):
        rows = "".join(f"{number}.png;{value}\n" for number, value in enumerate(values))
        write_files(tmp_path, {f"{n}.png": n for n in range(4)} | {"metadata.csv": "file_name;label\n" + rows})
        return load_dataset(tmp_path, 4, args=args).class_names

    assert classes([0.25, 1, "1,5", 2.125]) == [] and classes([1.5, 2.5, 1.5, 2.5]) == ["1.5", "2.5"]
    assert len(classes([0.25, 1, 1.5, 2.125], label_column="label")) == 4
