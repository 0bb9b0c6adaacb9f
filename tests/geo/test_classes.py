import pytest

from satjax.errors import UserError
from satjax.geo.classes import Labels, read_classes
from satjax.geo.files import find_rasters

FILES = ("Forest/a.tif", "Forest/b.tif", "Sea lake/c.tif")
ONE_EACH = ["Forest", "Sea lake"], False, [[0], [0], [1]]
SEVERAL = ["Forest", "Sea lake"], True, [[0], [0, 1], [1]]


@pytest.fixture
def read(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def read(text=None, column=None, multi_label=None, classes=(), source=""):
        source = str(tmp_path / ("list.csv" if text else source))
        if text:
            (tmp_path / "list.csv").write_text(text)
        images = find_rasters(source)
        labels = Labels.number(source, read_classes(source, images, column, multi_label, classes), multi_label, classes)
        return labels.classes, labels.multi_label, [labels.of[image] for image in images]

    return read


@pytest.mark.parametrize(
    "text",
    [
        None,
        "a.tif\nb.tif\nc.tif",
        "path,split\na.tif,train\nb.tif,train\nc.tif,train",
        "a.tif,Forest\nb.tif,Forest\nc.tif,Sea lake",
        "\ufeffMy chips\r\n\r\nLabel;File\r\nSea lake;Sea lake\\c.tif\r\n;\r\n forest ;a.tif\r\nForest;b.tif\r\n",
        "My chips\na.tif\tForest\nb.tif\tFOREST\nc.tif\tSea lake\na.tif\tForest",
        ",Filename,Label,ClassName,lat\n0,a.tif,0,Forest,4.5\n1,b.tif,0,Forest,4.6\n2,c.tif,1,Sea lake,4.7",
        "path,label,lat\n-,-,degrees\na.tif,Forest,4.5\nb.tif,Forest,4.6\nc.tif,Sea lake,4.7",
        "path,Forest,Sea lake\na.tif,1,0\nb.tif,1.0,\nc.tif,FALSE,TRUE",
    ],
)
def test_one_label_each_however_it_is_written(read, text):
    assert read(text) == ONE_EACH


@pytest.mark.parametrize(
    "text",
    [
        "path,labels\na.tif,Forest\nb.tif,Forest; Sea lake\nc.tif,Sea lake",
        'path;labels\na.tif;Forest\nb.tif;"Sea lake;Forest"\nc.tif;Sea lake',
        "path,tags\na.tif,Forest\nb.tif,Forest|Sea lake\nc.tif,Sea lake",
        "path,labels\na.tif,['Forest']\nb.tif,\"['Forest', 'Sea lake']\"\nc.tif,['Sea lake']",
        "path,Forest,Sea lake\na.tif,1,0\nb.tif,1,1\nc.tif,0,1",
    ],
)
def test_several_labels_however_they_are_written(read, text):
    assert read(text) == SEVERAL


def test_what_the_user_says_settles_a_doubt(read):
    assert read("a.tif,Forest\nb.tif,Forest\nb.tif,Sea lake\nc.tif,Sea lake", multi_label=True) == SEVERAL
    assert read("path,cover,by\na.tif,Forest,p\nb.tif,Forest,q\nc.tif,Sea lake,p", column="Cover") == ONE_EACH
    assert read("a.tif,x\nb.tif,\nc.tif,y", multi_label=True)[2] == [[0], [], [1]]


def test_numbers_sort_as_numbers_and_names_may_hold_commas(read):
    assert read("a.tif,10\nb.tif,2.0\nc.tif,02") == (["2", "10"], False, [[1], [0], [0]])
    assert read('a.tif,"Beaches, dunes"\nb.tif,Sea\nc.tif,Sea')[0] == ["Beaches, dunes", "Sea"]


def test_a_models_classes_keep_their_numbers(read):
    assert read(source="Sea lake", classes=["x", "sea_lake", "forest"]) == (["x", "sea_lake", "forest"], False, [[1]])
    with pytest.raises(UserError, match="not trained on: Forest"):
        read(classes=["Forrest", "Sea lake"])
    with pytest.raises(UserError, match="no column for z"):
        read("path,x,y\na.tif,1,0", classes=["x", "y", "z"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.tif,Forest\nb.tif,\nc.tif,Sea", "b.tif has 0 labels"),
        ("a.tif,Forest\nc.tif,Sea\na.tif,Sea", "line 3.*listed before"),
        ('a.tif,Forest\nb.tif,"Forest, Sea"\nc.tif,Sea', "one class or several"),
        ("path,tags\na.tif,clear primary\nb.tif,primary\nc.tif,clear", "one class or several"),
        ("path;label\na.tif;Forest\nb.tif;Forest;Sea", "line 3, has more cells"),
        ("path,cover,by\na.tif,Forest,p\nc.tif,Sea,q", "Which column.*cover, by"),
        ("path,label,class\na.tif,x,p\nb.tif,x,q\nc.tif,y,q", "Which column.*label, class"),
        ("path,label,lat\na.tif,,4.5\nb.tif,,4.6", "a.tif has 0 labels"),
        ("path,lat\na.tif,4.5\nb.tif,4.6", r"Which column.*\(lat\)"),
        ("a.tif,Forest\nb.tif,Forest", "only the class Forest"),
        ("path,label\na.tif,train\nb.tif,test", "mixes the splits test, train"),
        ("path,label,split\na.tif,x,train\nb.tif,y,test", "mixes the splits"),
        ("path,label,,\na.tif,x,y,\nb.tif,y,,", "line 2, has more cells"),
        ("path,label,label2\na.tif,x,y\nb.tif,x,\nc.tif,y,", "Which column"),
        ("path,fold\na.tif,3\nc.tif,4", "Which column"),
        ("path,kind,cloudy,checked\n" + "a.tif,p,0,1\nc.tif,q,1,1\n" * 2, "Which column"),
        ("a.tif,[0 1]\nb.tif,[1. 0.]", "a column, under its name"),
        ("a.tif,x/y\nb.tif,y", "one class or several"),
        ("a.tif,x;y\nb.tif,#REF!\nc.tif,y", "line 2: is .#REF!. a class or a missing label"),
        ("path,x,y,z\n" + "a.tif,1,0,0\n" * 4 + "b.tif,0,1,2", "line 6: z is '2'"),
    ],
)
def test_doubtful_lists_are_refused_by_their_cause(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_stray_image_and_a_name_that_occurs_twice_are_refused(read, tmp_path):
    (tmp_path / "a.tif").touch()
    with pytest.raises(UserError, match="beside the class folders"):
        read()
    (tmp_path / "a.tif").rename(tmp_path / "Sea lake/a.tif")
    with pytest.raises(UserError, match=r"could be .*Forest/a\.tif or"):
        read("a.tif\nc.tif")
