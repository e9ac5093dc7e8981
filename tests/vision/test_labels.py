import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.vision import Detect, Pipeline, Segment, TopK
from clinfer.vision.postprocessing.labels import read_labels
from clinfer.vision.preprocessing.placement import place
from tests.vision.models import scene, taking

PLACEMENT = place((64, 64), (64, 64), "stretch")


@pytest.fixture
def names_from(classifier, tmp_path):
    """What a model of three classes calls them, given a file."""

    def names(text, suffix=".txt"):
        (path := tmp_path / f"labels{suffix}").write_text(text, "utf-8")
        return TopK(classifier, labels=path)(np.float32([[3, 2, 1]])).labels

    return names


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", "cat\ncafé table\n\n", "utf-8"),
        ("a.txt", "cat \r\ncafé table", "utf-16"),
        ("a.names", "cat\r\ncafé table\r\n", "cp1252"),
        ("a.txt", "0  cat\n1  café table\n", "utf-8"),
        ("a.csv", 'id;name\r\n0;cat\r\n1;"café\xa0table"\r\n', "cp1252"),
        (
            "a.pbtxt",
            "item {\n id: 0\n name: 'cat'\n}\nitem { name: '/m/1' id: 1 display_name: \"café table\" }",
            "utf-8",
        ),
        ("data.yaml", "path: here\nnames:\n  0: cat  # a pet\n  1: café table\n", "utf-8"),
        ("data.yml", "nc: 2\nnames: [cat, 'café table']\n", "utf-8"),
        ("a.json", '["cat", "café table"]', "utf-8-sig"),
        ("a.json", '["cat", "café table"]', "utf-16-le"),
        ("a.json", '{"1": ["n02", "café table"], "0": ["n01", "cat"]}', "utf-8"),
        ("a.txt", "{0: 'cat',\n 1: 'café table'}", "utf-8"),
    ],
)
def test_labels_are_read_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_labels(tmp_path / name) == ("cat", "café table")


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize(
    "text",
    [
        "name\ncat\nhot dog\nhen",
        "Farm classes\ncat\nhot dog\nhen",
        "What the barn sees:\n\nlabel\ncat\nhot dog\nhen",
        "# from the barn\ncat\nhot dog\nhen",
        "cat\n\nhot dog\n\n\nhen\n",
        "cat,\nhot dog,\nhen,",
        "cat,\nhot dog,\nhen",
        "cat;;\nhot dog;;\nhen;;\n;;",
        '"cat",\n"hot dog",\n"hen"',
        "sep=;\nid;name\n0;cat\n1;hot dog\n2;hen",
        "sep=,\ncat\nhot dog\nhen",
        "Barn,\n,\nid,name\n0,cat\n1,hot dog\n2,hen",
        "Barn\n0 cat\n1 hot dog\n2 hen",
        "name,id\nhen,2\ncat,0\nhot dog,1",
        "cat,0\nhot dog,1\nhen,2",
        "cat: 0\nhot dog: 1\nhen: 2",
        "id,name,colour,count\n0,cat,red,7\n1,hot dog,tan,1\n2,hen,blue,0",
        "0,cat,#ff0000\n1,hot dog,#00ff00\n2,hen,#0000ff",
        "0,cat,\n1,hot dog,\n2,hen,",
        "0\tcat\n1\thot dog\n2\then",
        'index,mid,display_name\n0,/m/01yrx,"cat"\n1,/m/01b9xk,"hot dog"\n2,/m/09b5t,"hen"',
        "1 cat\n2 hot dog\n3 hen",
        "1. cat\n2. hot dog\n3. hen",
        "id,name\n1,cat\n2,hot dog\n3,hen",
        '{"1": "cat", "2": "hot dog", "3": "hen"}',
        '[{"id": 3, "name": "hen"}, {"id": 1, "name": "cat"}, {"id": 2, "name": "hot dog"}]',
    ],
)
def test_each_way_to_list_names_gives_the_same_ones(names_from, text, suffix):
    assert names_from(text, suffix) == ["cat", "hot dog", "hen"]


@pytest.mark.parametrize(
    "names",
    [
        ["20 mph", "30 mph", "50 mph"],
        ["1 star", "2 stars", "3 stars"],
        ["0", "1", "2"],
        ["level 0", "level 1", "level 2"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
    ],
)
def test_numbers_and_commas_may_be_part_of_names(names_from, names):
    assert names_from("\n".join(names)) == names


def test_a_class_that_a_numbered_file_leaves_out_is_called_by_its_number(names_from):
    assert names_from("0 cat\n2 hen") == ["cat", "1", "hen"]
    assert names_from("1 cat\n2 hen") == ["0", "cat", "hen"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Barn\ncat\ndog\nhen", "4 labels, from 'Barn' to 'hen', and the model has 3 classes"),
        ("cat\n\nhen", "2 labels"),
        ("1 cat\n2 dog\n3 hen\n4 cow", "4 labels"),
        ("0,cat,pet\n1,dog,pet\n2,hen,bird", "several columns hold words"),
        ("name,count\ncat,2\ndog,1\nhen,3", "'count' may hold the classes' numbers"),
        ("0 cat\n1 dog\n1 hen", "several lines have the number 1"),
        ("id,name\n0,cat\n,dog\n2,hen", "'dog' has no class number"),
        ("id,name\n0,cat\n1,dog, hot\n2,hen", "wider than its heading"),
        ("\n\n", "holds no labels"),
        ('["cat", "dog"', "not valid JSON"),
    ],
)
def test_a_file_that_may_be_misread_is_refused_with_its_cause(names_from, text, cause):
    with pytest.raises(ClinferError, match=cause):
        names_from(text)


@pytest.mark.parametrize("count", [2, 4])
def test_a_count_that_differs_from_the_models_is_an_error(classifier, detector, count):
    labels, message = [*"abcd"[:count]], f"{count} labels.* 3 classes"
    for session in classifier, detector:
        with pytest.raises(ClinferError, match=message):
            Pipeline(session, [scene()], labels=labels, preset="0-1").run()
    with pytest.raises(ClinferError, match=message):
        Segment(classifier, labels=labels)(np.zeros((1, 3, 8, 8), np.float32))


def test_numbering_from_1_is_refused_where_the_model_tells_no_count(cpu_device, tmp_path):
    (tmp_path / "a.txt").write_text("1 cat\n2 dog")
    detect = Detect(taking(cpu_device), "nms-free", labels=tmp_path / "a.txt")
    with pytest.raises(ClinferError, match="numbered from 1"):
        detect(np.float32([[[0, 0, 8, 8, 0.9, 1]]]), PLACEMENT)
