import csv
import io
import json
from pathlib import Path

import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, ManifestDataModule
from datamodules.sources import text
from datamodules.sources.manifest import delimited, json_records
from datamodules.sources.manifest import reader as manifest
from tests.data import PLAIN, column, hwc, jpeg, photo, png, rows, write

PATHS = ["img/a.png", "img/b c.png", "img/ü.png"]
LABELS = ["bee", "ant", "bee"]
FRAME = pandas.DataFrame({"image": PATHS, "label": LABELS})


@pytest.fixture(autouse=True)
def _images(tmp_path):
    write(tmp_path, {path: png(number) for number, path in enumerate(PATHS)})


def read(content, name="list.csv", **options):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return ManifestDataModule(name, **{**PLAIN, "batch_size": 1, "num_workers": 0, **options})


def lines(template, header=""):
    return header + "".join(template.format(*each) for each in zip(PATHS, LABELS, strict=True))


SPELLINGS = {
    "path, label": lines("{}, {}\n"),
    "path label": lines("{} {}\n"),
    "aligned columns": lines("{:<16}  {}\n", "image             label\n"),
    "label first": lines("{1},{0}\n"),
    "tabs": lines("{}\t{}\n", "file_name\tcls\n"),
    "bars": lines("{} | {}\n", "Path | Class\n"),
    "spreadsheet": lines("{};{};;\r\n;;;\r\n", "\ufeffsep=;\r\nMy images, 2024;;;\r\n\r\n File Name ;LABEL;;\r\n"),
    "title, no header": lines("{},{}\n", "# made by hand\n\n"),
    "old Mac line ends": lines("{},{}\r", "image,label\r"),
    "all quoted": lines('"{}", "{}"\n', '"image", "label"\n'),
    "padded cells": lines(" {} , {} \n", "image,label\n"),
    "joined files": lines("image,label\n{},{}\n"),
    "Windows paths": lines("./{},{}\n").replace("/", "\\"),
    "no extension": lines("{},{}\n", "id,label\n").replace(".png", ""),
    "pandas CSV": FRAME.to_csv(),
    "pandas CSV of unnamed columns": pandas.DataFrame(FRAME.to_numpy()).to_csv(index=False),
    "a slash for the root": lines("/{},{}\n"),
    "pandas JSON": FRAME.to_json(),
    "pandas split": FRAME.to_json(orient="split"),
    "pandas index": FRAME.to_json(orient="index", indent=1),
    "JSON array": FRAME.to_json(orient="records", indent=2),
    "JSON Lines": "\n" + FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "wrapped": json.dumps({"version": 1, "annotations": FRAME.to_dict("records")}),
    "pairs": json.dumps(FRAME.to_numpy().tolist()),
    "name to label": json.dumps({path.removesuffix(".png"): label for path, label in FRAME.to_numpy()}),
    "Parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_samples(content):
    module = read(content)
    seen = rows(module.train_dataloader())
    assert [(row["id"], int(row["label"])) for row in seen] == list(zip(PATHS, [1, 0, 1], strict=True))
    assert all((hwc(row["image"]) == photo(number)).all() for number, row in enumerate(seen))
    assert module.classes == ["ant", "bee"]


captions = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)


@settings(max_examples=200)
@given(
    st.lists(captions, min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.booleans(),
)
def test_captions_come_back_as_written(texts, delimiter, ending, quote_all, titled):
    out = io.StringIO(newline="")
    writer = csv.writer(out, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    for row in [*[["Export of 1 May"], []] * titled, ["Image", "Caption"], *([PATHS[0], each] for each in texts)]:
        writer.writerow(row)
        out.seek(out.tell() - 2)
        out.truncate()
        out.write(ending)
    assert read(out.getvalue()).tables["train"].take("text") == texts


values = st.recursive(
    st.none() | st.booleans() | st.integers() | captions,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(values, min_size=1, max_size=7), st.booleans())
def test_extra_json_values_pass_through_across_chunks(monkeypatch, extras, as_lines):
    monkeypatch.setattr(json_records, "CHUNK_ROWS", 2)
    monkeypatch.setattr(text, "BLOCK", 60)
    records = [{"image": PATHS[0], "extra": each} for each in extras]
    content = "\n".join(map(json.dumps, records)) if as_lines else json.dumps(records)
    assert json.dumps(read(content).tables["train"].take("extra")) == json.dumps(extras)


@settings(max_examples=300)
@given(st.lists(st.text('ab ,"\t1', max_size=7), min_size=1, max_size=6), st.sampled_from([",", ", ", "\t", " "]))
def test_arrow_and_python_read_any_lines_alike(monkeypatch, cells, delimiter):
    path = Path("list.csv")
    path.write_text(
        f"image{delimiter}text\n" * 2 + "".join(f"{'a.png' + delimiter if each else ''}{each}\n" for each in cells)
    )

    def records():
        try:
            chunks = list(delimited.read_delimited(path))
        except DataError as error:
            return str(error)
        return [
            row
            for each in chunks
            for row in zip(each.lines, *(c.to_pylist() for c in each.columns.values()), strict=True)
        ]

    with monkeypatch.context() as patch:
        patch.setattr(text, "BLOCK", 10)
        by_arrow = records()
        patch.setattr(delimited, "_regular_block", lambda *arguments: None)
        assert by_arrow == records()


def test_json_lines_keep_their_values_and_lines_in_later_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 1)
    days, scores = ["2020-01-01", "2020-01-02", "x\udc00", "y", "z"], [0.5, 1.5, 2.5, float("nan"), 3.5]
    content = [
        json.dumps({"image": PATHS[0], "text": day, "score": score}) for day, score in zip(days, scores, strict=True)
    ]
    table = read("\n".join([*content[:4], "", content[4]])).tables["train"]
    assert table.take("text") == [*days[:2], "x\ufffd", "y", "z"]
    assert (table.take("score"), table.where(4)[-7:]) == ([0.5, 1.5, 2.5, None, 3.5], "line 6)")


def test_raw_tsv_keeps_its_quotes_and_csv_numbers_are_numbers():
    module = read('image\ttext\tstars\tcode\nimg/a.png\t"Hi" she said\t5\t007\nimg/a.png\t"open\t3\t12\n')
    assert [column(module, name) for name in ("text", "stars", "code", "id")] == [
        ['"Hi" she said', '"open'],
        [5, 3],
        ["007", "12"],
        ["img/a.png", "img/a.png#1"],
    ]


@pytest.mark.parametrize(
    ("cells", "options", "labels", "classes"),
    [
        (["3", "0", "1.0"], {}, [3, 0, 1], ["0", "1", "2", "3"]),
        (["0.5", "2", "-1e1"], {}, [0.5, 2, -10], None),
        (["bär", "ba\u0308r", "x"], {}, [0, 0, 1], ["bär", "x"]),
        (['"[1.0, 0.0]"', '"[0., 1.]"', '"[True, True]"'], {}, [[1, 0], [0, 1], [1, 1]], ["0", "1"]),
        (["['a' 'b c']", "\"('a',)\"", "[b c]"], {}, [[1, 1], [1, 0], [0, 1]], ["a", "b c"]),
        (["[10.0 21.0]", "[1.0 2.0]", "[3.0 4.0]"], {}, [[10, 21], [1, 2], [3, 4]], None),
        (["1.0", "02", "3"], {"classes": ["1", "2", "3"]}, [0, 1, 2], ["1", "2", "3"]),
        (["NA", "null", "none"], {}, [0, 2, 1], ["NA", "none", "null"]),
        (["1990", "2000", "2001"], {"label_type": "regression"}, [1990, 2000, 2001], None),
        (['"1,5"', "2", "3"], {"label_type": "regression"}, [1.5, 2, 3], None),
        (["-1", "1", "1"], {"classes": [-1, 1]}, [0, 1, 1], ["-1", "1"]),
        (["1", "0", "1"], {"classes": ["no", "yes"]}, [1, 0, 1], ["no", "yes"]),
        (["a b", "b", ""], {"label_type": "multilabel"}, [[1, 1], [0, 1], [0, 0]], ["a", "b"]),
        (["\"['a', 'b']\"", "['b']", "[]"], {}, [[1, 1], [0, 1], [0, 0]], ["a", "b"]),
        (["[1 2]", "0", "[2]"], {}, [[0, 1, 1], [1, 0, 0], [0, 0, 1]], ["0", "1", "2"]),
        (["[unknown]", "cat", "cat"], {}, [0, 1, 1], ["[unknown]", "cat"]),
        (['"(0, 2)"', '"(4, 6)"', '"(0, 2)"'], {"label_type": "class"}, [0, 1, 0], ["(0, 2)", "(4, 6)"]),
        (['"(0, 2)"'] * 3, {"classes": ["(4, 6)", "(0, 2)"]}, [1, 1, 1], ["(4, 6)", "(0, 2)"]),
        (
            ["a b", "c", "c"],
            {"label_type": "multilabel", "classes": ["a b", "c"]},
            [[1, 0], [0, 1], [0, 1]],
            ["a b", "c"],
        ),
        (['"[1, 0]"', '"[0, 1]"', '"[1, 1]"'], {}, [[1, 0], [0, 1], [1, 1]], ["0", "1"]),
        (['"[0.5, 1]"', '"[2, 3]"', '"[4, 5]"'], {}, [[0.5, 1], [2, 3], [4, 5]], None),
    ],
)
def test_kinds_of_label(cells, options, labels, classes):
    module = read(
        "image,label\n" + "".join(f"{path},{cell}\n" for path, cell in zip(PATHS, cells, strict=True)), **options
    )
    assert (column(module, "label"), module.classes) == (labels, classes)
    whole = classes and not isinstance(labels[0], list)
    assert module.first_batch()["label"].dtype == (torch.int64 if whole else torch.float32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,text\nimg/a.png,fine\nimg/a.png,a cat, sitting\n", "list.csv, line 3 has 3 cells.*quotes"),
        ("image,label\nimg/a.png,x\n\nimg/a.png\n", "line 4 has 1 cells"),
        ('image,text\nimg/a.png,"open\nimg/a.png,b\n', "line 2.*quotes"),
        ("image,label\nimg/a.png,x\nimg/a.png,\n", r"line 3\): the label is missing"),
        ("image,label\nimg/a.png,1\nimg/a.png,NA\n", r"line 3\): the label is missing"),
        ("image,label\nimg/a.png,x\n,x\n", r"line 3\): the image is missing"),
        ("image,label\nimg/a.png,x\nimg/gone.png,x\n", r"gone.png \(.*list.csv, line 3\): No such file"),
        ("image,label,Label\nimg/a.png,x,y\n", "two columns are named"),
        ("image,label\nimg/a.png,Cat\nimg/a.png,cat\n", "differ only in letter case"),
        ("image,label\nimg/a.png,\n", "the label is missing"),
        ('[{"image": "img/a.png", "label": "x"}, {"image": "img/a.png", "label": NaN}]', "the label is missing"),
        ("image;label\nimg/a.png;1,5\n", "decimal number or a list"),
        ("image,label\nimg/a.png,1.5\nimg/a.png,big\n", "mix numbers"),
        ("image,label\nimg/a.png,-1\nimg/a.png,1\n", "cannot be a class index"),
        ('image,label\nimg/a.png,"(25, 32)"\n', "a class's name, two classes or two numbers"),
        ('text,image\n"Hello,img/a.png\na pipe of 5",img/a.png\n', "line 2: a quotation mark opens"),
        ("id_code,diagnosis\na,2\nb,0\n", "no column that is plainly the image, among 'id_code'"),
        ("img/a.png,x,y\n", "3 columns and no header"),
        ("img/a.png 0 1 0\n", "4 columns and no header"),
        ("left,right\nimg/a.png,img/a.png\n", "no column that is plainly the image"),
        ("image,label\n", "lists no images"),
        ("", "has no rows"),
        ("image,label\nhttps://example.invalid/a.png,x\n", "lists URLs"),
        ("image,label\nimg/a.png,bär\n".encode("cp1252"), "not text in UTF-8.*encoding="),
        ('{"image": "img/a.png"}\n{"image": "img/a.png"\n', "line 2 is not valid JSON"),
        ('{"image": "img/a.png"}\n7\n', "line 2 is not a record"),
        ('{"img/a.png": 1, "img/a.png": 2}', "two values"),
        ("[" * 100_000, "nested too deeply"),
        (b"PAR1 cut off", "not a whole Parquet file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_or_broken_is_named(content, message):
    with pytest.raises(DataError, match=message):
        rows(read(content).train_dataloader())


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100)
    with pytest.raises(DataError, match="line 2 is past the limit"):
        read(f"image,text\nimg/a.png,{'x' * 200}\n").setup()


def test_columns_encoding_and_rename():
    content = "photo,species,label\nimg/a.png,bär,old\n".encode("utf-16")
    module = read(
        content, encoding="utf-16", columns={"image": "Photo", "label": "species"}, rename={"image": "pixel_values"}
    )
    assert list(module.first_batch()) == ["id", "source_label", "pixel_values", "label"]
    assert module.classes == ["bär"]
    with pytest.raises(DataError, match="Did you mean 'species'"):
        read(content, encoding="utf-16", columns={"label": "specis"}).setup()


def test_columns_by_position_and_captions_without_a_header():
    assert "mask" in read("img/a.png img/a.png\n", columns={"image": 0, "mask": 1}).tables["train"].images
    assert column(read("img/a.png a cat, sitting on a mat\n", columns={"text": 1}), "text") == [
        "a cat, sitting on a mat"
    ]


def test_source_and_target_are_a_pair_only_if_both_are_images():
    pair = read(json.dumps({"source": PATHS[0], "target": PATHS[1], "prompt": "p"})).first_batch()
    assert (hwc(pair["image"][0]) == photo(1)).all()
    assert "conditioning_image" in pair
    assert column(read(f"image,source,target\n{PATHS[0]},web,1\n"), "label") == [1]


def test_coco_captions_find_their_folder_and_stay_in_one_split(tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(10)]
    annotations = [{"id": 5 * n + k, "image_id": n, "caption": f"{n} no. {k}"} for k in range(5) for n in range(10)]
    write(tmp_path, {f"val2017/{n}.jpg": jpeg(n) for n in range(10)})
    write(tmp_path, {"annotations/captions_val2017.json": json.dumps({"images": images, "annotations": annotations})})
    module = ManifestDataModule("annotations/captions_val2017.json", image_size=8, val_split=0.2)
    train, val = (column(module, "image_id", split) for split in ("train", "val"))
    assert (len(train), len(val), set(train) & set(val)) == (40, 10, set())


def test_splits_share_one_class_map_and_test_may_lack_labels(tmp_path):
    write(
        tmp_path, {"lists/val.csv": "image,label\nimg/a.png,bee\n", "lists/test.csv": f"image\n{tmp_path}/img/a.png\n"}
    )
    module = read(SPELLINGS["tabs"], val="lists/val.csv", test="lists/test.csv", root=".", val_split=None)
    assert column(module, "label", "val") == [1]
    assert column(module, "id", "predict") == ["img/a.png"]
    write(tmp_path, {"lists/val.csv": "image,label\nimg/a.png,wasp\n"})
    with pytest.raises(DataError, match="'wasp', which train has not"):
        module.with_options().setup()


def test_skipping_drops_incomplete_rows():
    module = read("image,label\nimg/a.png,x\nimg/b c.png,\n", on_error="skip")
    assert (column(module, "id"), list(module.skipped)) == (["img/a.png"], ["img/b c.png"])


def test_a_large_manifest_is_indexed_once_and_again_when_it_changes(monkeypatch):
    monkeypatch.setattr(manifest, "_SMALL", 0)
    monkeypatch.setattr(text, "BLOCK", 20)
    module = read(SPELLINGS["path, label"])
    assert column(module, "id") == PATHS
    with monkeypatch.context() as patch:
        patch.delattr(manifest, "read_delimited")
        assert column(module.with_options(), "label") == [1, 0, 1]
    assert column(read(lines("{},x\n")), "label") == [0, 0, 0]


def test_a_stray_quote_swallows_no_records():
    content = 'image,text\nimg/a.png,"a quote starts\nimg/a.png,plain\nimg/a.png,a tv of 32"\n'
    assert column(read(content.replace(",", "\t")), "text") == ['"a quote starts', "plain", 'a tv of 32"']
    with pytest.raises(DataError, match="line 2: a quotation mark opens"):
        read(content).setup()


def test_odd_first_records_are_not_taken_for_a_header():
    assert column(read("img/a,x\nimg/b c,y\nimg/ü.png,x\n"), "id") == PATHS
    assert column(read("a,0.5\na.png,1.5\n", root="img"), "label") == [0.5, 1.5]
    with pytest.raises(DataError, match=r"a copy\.jgp.*line 1"):
        rows(read("a copy.jgp,y\nimg/a.png,x\n").train_dataloader())


def test_lists_of_labels_of_any_length_after_a_path():
    assert column(read("img/a.png 1\nimg/a.png 0 1\n", label_type="multilabel"), "label") == [[0, 1], [1, 1]]


def test_a_split_column_is_honoured():
    module = read("image,label,Split\nimg/a.png,x,train\nimg/b c.png,,TEST\nimg/ü.png,x,valid\n", val_split=None)
    assert [column(module, "id", split) for split in ("train", "test", "val")] == [[path] for path in PATHS]
    assert len(column(module.with_options(columns={"split": None, "label": None}), "id")) == 3


def test_a_split_column_under_other_options():
    frame = FRAME.assign(part=["train", "test", "val"])
    named = frame.rename(columns={"part": "split"}).assign(label="x")
    for module in (
        read(named.to_csv(), predict="list.csv", val_split=None),
        read(named.to_csv(), val="list.csv", test="list.csv", val_split=None),
        read(frame.assign(label="x").to_csv(), "part.csv", columns={"split": "part"}, val_split=None),
        read(named.astype({"split": "category"}).to_parquet(), "list.parquet", val_split=None),
    ):
        assert [column(module, "id", split) for split in ("train", "test", "val")] == [[path] for path in PATHS]
    with pytest.raises(DataError, match="has val rows, but val has data of its own"):
        read(named.to_csv(), val="part.csv").setup()


def test_rows_for_testing_are_never_trained_on():
    assert read("image,split\nimg/a.png,val\nimg/ü.png,test\n", val_split=None).tables.keys() == {
        "val",
        "test",
        "predict",
    }


def test_each_of_several_manifests_finds_its_images_though_some_are_gone(tmp_path):
    write(tmp_path, {"train/1.png": png(1), "val/1.png": png(2), "train.csv": "0.png\n1.png\n", "val.csv": "1.png\n"})
    seen = rows(ManifestDataModule(["train.csv", "val.csv"], **PLAIN, on_error="skip").predict_dataloader())
    assert [row["id"] for row in seen] == ["train/1.png", "val/1.png"]
    assert all((hwc(row["image"]) == photo(n)).all() for n, row in enumerate(seen, 1))


def test_names_and_captions_without_a_header():
    assert read("".join(f"img/a.png,Acura RL Sedan {n % 196}\n" for n in range(600))).num_classes == 196
    assert read("img/a Boeing 707\nimg/a A300\n", label_type="class").dataset("train").classes == ["A300", "Boeing 707"]
    assert column(read("img/a,hat\nimg/a,cap\nimg/a,mask\nimg/a,hat\n"), "label") == [1, 0, 2, 1]
    for rows_of_one_kind in ("img/a.png\t一只狗在公园里奔跑玩耍\n", "img/a.png\ta red circle\n" * 5):
        with pytest.raises(DataError, match="a class or a caption"):
            read(rows_of_one_kind).setup()


def test_wordy_headers_and_captions_that_name_a_file():
    header = "Name of file,Description of the picture\n"
    module = read(header + 'img/a.png,"A cat on a mat, from 12.jpg\nShot in May"\n', columns={"text": None})
    assert column(module, "id") == ["img/a.png"]


def test_half_an_emoji():
    assert column(read('{"image": "img/a.png", "text": "x\\ud83d"}'), "text") == ["x\ufffd"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_each_manifest_has_its_own_folder_and_more_may_be_added(tmp_path, suffix):
    def add(number):
        content = getattr(pandas.DataFrame({"image": ["0.png"]}), f"to_{suffix}")(index=False)
        write(tmp_path / f"sets/{number}", {"0.png": png(number), f"list.{suffix}": content})
        return rows(ManifestDataModule(f"sets/*/list.{suffix}", **PLAIN).train_dataloader())

    assert [row["id"] for row in add(1)] == ["1/0.png"]
    assert [(row["id"], (hwc(row["image"]) == photo(n)).all()) for n, row in enumerate(add(0))] == [
        ("0/0.png", True),
        ("1/0.png", True),
    ]


def test_partitioned_parquet_and_a_competitions_layout(tmp_path):
    FRAME.to_parquet("parts", partition_cols=["label"])
    assert column(ManifestDataModule("parts/*/*.parquet", root=".", **PLAIN), "label") == [0, 1, 1]
    write(tmp_path, {"train/7.png": png(0)})
    assert column(read("id,label\n7,x\n", "train.csv"), "id") == ["7.png"]


def test_a_split_file_pins_embedded_images_whose_rows_move():
    def validation(numbers):
        frame = pandas.DataFrame({"image": [png(n) for n in numbers], "number": list(numbers)})
        return column(read(frame.to_parquet(), val_split=4, split_file="split.csv"), "number", "val")

    assert validation(range(5, 20)) == validation(range(20))


@pytest.mark.parametrize("above", ["// exported today", "```jsonl"])
def test_a_line_above_json_records_is_named(above):
    with pytest.raises(DataError, match="line 1 is not valid JSON"):
        read("\n".join([above, *(json.dumps({"image": path, "label": "a"}) for path in PATHS)])).setup()
