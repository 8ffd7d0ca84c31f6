"""Lists of a segmentation's classes, as data sets and spreadsheets have them."""

from pathlib import Path

import pytest

from sslrun.data.masks.class_list import read_class_list
from sslrun.data.masks.classes import classes_of_list
from sslrun.errors import UserError

COLOURS = [128, 2**24 + 258]


def classes_of(text, encoding="utf-8", in_colour=False):
    Path("classes.txt").write_bytes(text.encode(encoding))
    return classes_of_list(read_class_list("classes.txt"), in_colour, 255)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("sky\r\ntraffic light\r\n\r\n", [0, 1]),
        ("Class name\nsky\ntraffic light", [0, 1]),
        ("# my classes\nsky\n# only those that are lit\ntraffic light", [0, 1]),
        ("7 sky\n3, traffic light", [7, 3]),
        ("sky,7\ntraffic light: 3", [7, 3]),
        ("128 128 128\tsky\ntraffic light,0,1,2\n", COLOURS),
        ("sky #808080\n#000102 traffic light", COLOURS),
        ("# label:color_rgb:parts:actions\nsky:128,128,128::\ntraffic light:0,1,2::", COLOURS),
        ("name,r,g,b\nsky,128,128,128\ntraffic light,0,1,2\n", COLOURS),
        ('Classes,,\n"name","r","g","b"\n"sky","128","128","128",\n,,,\ntraffic light,0,1,2', COLOURS),
        ("Blue;Green;Red;Class name;pixels\n128;128;128;sky;50\n2.0;1.0;0.0;traffic light;9", COLOURS),
        ('label,color\nsky,"(128, 128, 128)"\ntraffic light,#000102', COLOURS),
        ("Pixel Value, Class\n7, sky\n3, traffic light", [7, 3]),
        ("name,label\nsky,7\ntraffic light,3", [7, 3]),
        ("Idx\tRatio\tTrain\tName\n7\t0.15\t116\tsky\n3\t0.10\t60\ttraffic light", [7, 3]),
        ("name,notes\nsky,and clouds\ntraffic light", [0, 1]),
        ("Nummer;Klasse\n7;sky\n3;traffic light", [7, 3]),
    ],
)
def test_each_layout_gives_the_names_and_values(text, values, encoding):
    classes = classes_of(text, encoding)
    assert (classes.values, classes.names, classes.ignored) == (values, ["sky", "traffic light"], [255])


@pytest.mark.parametrize(
    "text", ["7 sky 128 128 128\n3,traffic light,0,1,2", "name,r,g,b,id\nsky,128,128,128,7\ntraffic light,0,1,2,3"]
)
def test_a_class_may_have_a_number_and_a_colour(text):
    assert classes_of(text).values == [7, 3]
    assert classes_of(text, in_colour=True).values == COLOURS


def test_a_name_keeps_its_number_and_ignore_does_not_count():
    assert classes_of("type 2\ntype 1").names == ["type 2", "type 1"]
    assert classes_of("7 sky\n0: Ignore").ignored == [0, 255]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sky,0.5,0.5,0.9", "'sky' has '0.5,0.5,0.9', which is no colour"),
        ("name,r,g,b\nsky,0,0,256", "no colour"),
        ("name,r,g,b\nsky,0,0", "no colour"),
        ("name,id\nsky,1\ncar,two", "'car' has the value 'two'"),
        ("name,code\nsky,7\ncar,3", "whether the column 'code' has the values"),
        ("1 sky\n1 car", "'sky' and 'car' both have the value 1"),
        ("sky" * 400, "is too long"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        classes_of(text)
