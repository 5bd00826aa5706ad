import pandas as pd
import pytest

from stoker import StokerWarning
from stoker.readers import Images, Video
from tests.readers.data import flat, number_of, write, write_video


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "v.mp4", 4)


def labels_of(video, table, **options):
    return [
        getattr(label, "tolist", lambda x=label: x)() for _, label in Video(video, table, **options)
    ]


def saved(folder, text, name="labels.csv"):
    return write(folder / name, text.encode() if isinstance(text, str) else text)


WHOLE = [3, 1, 4, 1]
HALVES = [0.5, 1.25, -2, 3.5]
NAMES = ["walk", "run", "sit down", "é"]
PAIRS = [[3, 1], [4, 1], [5, 9], [2, 6]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3\n1\n4\n1", WHOLE),
        ("\ufeff3\r\n\r\n 1 \r\n4\r\n1\r\n\r\n", WHOLE),
        ("3\r1\r4\r1\r".encode("utf-16"), WHOLE),
        ("Run 7, camera 2\n\nlabel\n3\n1\n# checked\n4\n1\n", WHOLE),
        ("frame,label\n0,3\n1,1\n2,4\n3,1\n", WHOLE),
        ("0,3\n1,1\n2,4\n3,1\n", WHOLE),
        ("1 3\n2 1\n3 4\n4 1\n", WHOLE),
        ('sep=;\nMy labels;\n"Label";"Frame"\n"4";2\n3;0\n;\n1;3\n1;1\n', WHOLE),
        ("file,label\na.jpg,3\nb.jpg,1\nc.jpg,4\nd.jpg,1\n", WHOLE),
        ("x,y,label\n1,2,3\n1,2,1\n1,2,4\n1,2,1\n", WHOLE),
        (",steps\n1,1\n0,3\n2,4\n3,1\n", WHOLE),
        ("frame,id\n0,3\n1,1\n2,4\n3,1\n", WHOLE),
        ("frame,label,note\n0,3\n1,1,blurred\n2,4\n3,1\n", WHOLE),
        ("3,\n1,\n4,\n1,\n", WHOLE),
        ("0.5\n1.25\n-2\n3.5\n", HALVES),
        ("0,5\n1,25\n-2\n3,5\n", HALVES),
        ("label\n0,5\n1,25\n-2,0\n3,5\n", HALVES),
        ("speed\n0,5\n1,25\n-2,0\n3,5\n", HALVES),
        ("frame;speed\n0;0,5\n1;1,25\n2;-2,0\n3;3,5\n", HALVES),
        ("frame,speed\n-,m/s\n0,0.5\n1,1.25\n2,-2\n3,3.5\n", HALVES),
        ("x,y\n3,1\n4,1\n5,9\n2,6\n", PAIRS),
        ("3\t1\n4\t1\n5\t9\n2\t6\n", PAIRS),
        ("walk\nrun\nsit down\né\n", NAMES),
        ("Title\nlabel\nwalk\nrun\nsit down\né\n", NAMES),
        ("frame,action\n0,walk\n1,run\n2,sit down\n3,é\n", NAMES),
        ("action,seen\nwalk,yes\nrun,no\nsit down,no\né,no\n", NAMES),
        ('label,note\n3,"two\nlines, 5"\n1,a\n4,"stray\n1,b\n', WHOLE),
        ('"frame"\t"label"\n"0"\t"3"\n"1"\t"1"\n"2"\t"4"\n"3"\t"1"\n', WHOLE),
    ],
)
def test_video_labels_as_people_save_them(video, tmp_path, text, expected):
    assert labels_of(video, saved(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n2\n3\n", "has 3 labels, but .* has 4 frames"),
        ("a\nb\nc\nd\ne\n", "has 5 labels, but .* has 4 frames"),
        ("1\n2\nn/a\n4\n", "line 3: 'n/a'"),
        ("3,1\n4,1\n5,9\n2,6\n", "line 1: '3,1' may be two numbers"),
        ("label\n1,234\n5\n6\n7\n", "line 2: .* decimals or thousands"),
        ("frame,label\n0,1\n1,1\n3,1\n4,1\n", "line 4: frame 3"),
        ("frame,label\n0,1\n1,\n2,1\n3,1\n", "line 3"),
        ("a\nb\né\nd\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("frame,speed\n0,\n1,\n2,\n3,\n", "no labels"),
        ("frame,time,action\n0,0.0,\n1,0.5,\n2,1.0,\n3,1.5,\n", "'action' is empty"),
        ("label,time\n,0.0\n,0.5\n,1.0\n,1.5\n", "'label' is empty"),
        ("\n", "is empty"),
        ("frame,label\n", "has a header, but no labels"),
        ("1\n#N/A\n3\n4\n", "line 2: '#N/A'"),
        ("1\nNaN\n3\n4\n", "line 2: 'NaN' is among whole numbers"),
        ("label\nn/a\n2\n3\n4\n", "line 2: 'n/a'"),
        ("label\n1\n2\n3\n", "below its header .*has 3 labels"),
        ("label\nwalk\nNA\nrun\nrun\n", "line 3: 'NA' marks a missing label"),
        ("frame,label\n0,1|2\n1,2|1\n2,1|3\n3,1|2\n", "line 2: .* several labels"),
        ('frame,label\n0,"1,2"\n1,3\n2,"0,4"\n3,1\n', "line 2: '1,2' may be two classes"),
        (",frame\n0,0\n1,1\n2,2\n3,3\n", "no labels"),
        ("id\n0\n1\n2\n3\n", "label_column="),
        ("id,speed\n7,1\n7,2\n8,3\n8,4\n", "label_column="),
        ("class,target\n1,2\n1,2\n1,2\n1,2\n", "label_column="),
        ("x,y,species\n1,2,a\n1,2,a\n1,2,a\n1,2,a\n", "label_column=.*'species': 'a'"),
        (f"1\n{2**64}\n3\n4\n", "line 2: .* 64 bits"),
    ],
)
def test_unclear_video_labels_name_the_cause(video, tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"labels\.csv.*{message}"):
        Video(video, saved(tmp_path, text))


def test_labels_of_several_videos(video, tmp_path):
    file = saved(tmp_path, "4\n5\n6\n7\n", "b.txt")
    first = saved(tmp_path, "0\n1\n2\n3\n", "a.txt")
    for labels in (range(8), [range(4), range(4, 8)], [first, str(file)]):
        assert labels_of([video, video], labels) == list(range(8))
    assert [y for _, y in Video([video, video], ["a", "b"], clip=3)] == ["a", "a", "b", "b"]
    assert [y.tolist() for _, y in Video(video, file, clip=3)] == [[4, 5, 6], [5, 6, 7]]
    assert Video([video, video], [range(4), [0.5] * 4], clip=2)[0][1].is_floating_point()
    with pytest.raises(ValueError, match="7 labels, but the 2 videos have 8 frames"):
        Video([video, video], range(7))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x/a.png,3\nx/b é.png,1\n", [3, 1]),
        ("\ufeffMy photos\r\n\r\npath;label\r\nx\\a.png;3\r\n;\r\nx/b é.png;1\r\n", [3, 1]),
        ('label,path\n3.0,"x/a.png"\n1.0, "x/b é.png"\n', [3, 1]),
        (",file,score\n0,x/a.png,3\n1,x/b é.png,1\n", [3, 1]),
        ("file,width,Class\nx/a.png,8,dog\nx/b é.png,8,cat\n", [1, 0]),
        ("id,label\na,3\nb é,1\n", [3, 1]),
        ("Photos\nphoto;breed\nx\\a;pug\nx/b é;lab\n", [1, 0]),
        ("id,label\na.png,3\nb é.png,1\n", [3, 1]),
        ("image,x,y,label,label_name\nx/a.png,5,6,3,pug\nx/b é.png,5,6,1,lab\n", [3, 1]),
        (",image\n7,x/a.png\n2,x/b é.png\n", [0, 0]),
        ("id,image,score\n0,x/a.png,3\n1,x/b é.png,1\n", [3, 1]),
        ("Image,Id\nx/a.png,w7\nx/b é.png,w7\n", [0, 0]),
        ("mask,image,label\nm.png,x/a.png,3\nn.png,x/b é.png,1\n", [3, 1]),
        ("path,filename,label\nx/a.png,a.png,3\nx/b é.png,b é.png,1\n", [3, 1]),
        ("image,weight\n,kg\nx/a.png,3\nx/b é.png,1\n", [3, 1]),
        ('image,score\nx/a.png,"0,05"\nx/b é.png,"1,5"\n', [0.05, 1.5]),
        ("x/a.png toy poodle\nx/b é.png poodle\n", [1, 0]),
        ("x/a.png 3\nx/b é.png 1\n", [3, 1]),
        ("x/a.png;0,5\nx/b é.png;1,25\n", [0.5, 1.25]),
        ("x/a.png\nx/b é.png\n", [0, 0]),
        ("x/a.png,3\nx/b e\u0301.png,1\n", [3, 1]),
    ],
)
def test_image_lists_as_people_save_them(tmp_path, text, expected):
    paths = [str(write(tmp_path / "x" / name, flat(0))) for name in ("a.png", "b é.png")]
    images = Images(saved(tmp_path, text))
    assert list(images.paths) == paths
    assert [(label, type(label)) for _, label in images] == [(x, type(x)) for x in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1\na.png,\na.png,2\n", "line 2"),
        ("a.png,1\na.png,?\na.png,2\n", r"line 2: '\?'"),
        ("a.png,1,5\na.png,2,5\n", "which holds the labels"),
        ("path,label\na.png,\n", "'label' is empty"),
        ("a.png,1\na.png,2\nTotal,3\n", "line 3: 'Total' is no image"),
        ("a.png;1\na.png;1.200\n", "line 2: .* decimals or thousands"),
        ("path,label\n", "lists no images"),
        ("image,score\n", "lists no images"),
        ("image,score\na.png,\n", "'score' is empty"),
        ("image,x,y,w,h,species\na.png,1,5,3,4,pug\n", "label_column=.*'species': 'pug'"),
        ("a.png 1 0 0\na.png 0 1 0\n", "label_column=.*{0: 'a.png', 1: '1', 2: '0', 3: '0'}"),
        ("id,image\n11,a.png\n12,a.png\n", "label_column="),
        ("0,a.png\n1,a.png\n", "label_column="),
        ("image,mask\na.png,m.png\n", "label_column="),
        ("left,right,label\na.png,b.png,1\n", "path_column="),
        ('image,label\na.png,"1,2"\na.png,3\n', "line 2: '1,2' may be two classes"),
        ("image\tlabels\na.png\t1,2\n", "line 2: '1,2' may be two classes"),
        ("a.png;2,10\na.png;3\n", "line 1: '2,10' may be two classes"),
        ("image,label\na.png,A|B\na.png,B|A\n", "line 2: .* several labels"),
        ("image,label\na.png,1 0 0\n", "line 2: .* several labels"),
        ('image,label\na.png,"[1, 2]"\n', "line 2: .* several labels"),
        ("image,label\na.png,cat dog\na.png,dog cat\n", "line 3: .* several labels"),
        ('a.png,cat\na.png,dog\na.png,"cat,dog"\n', "line 3: .* several labels"),
        ("image,label\na.png,cat\na.png,NA\n", "line 3: 'NA' marks a missing label"),
        ("image,label\n,cat\na.png,dog\n", "line 2: the path is missing"),
        ("image,label\n,1\na.png,2\n", "line 2: the path is missing"),
        ("image,label\nscan,cat\na.png,dog\n", "line 2: 'scan' is no image"),
        ("scan,1\na.png,2\n", "line 1: 'scan' is no image"),
        ("scan,cat\na.png,cat\n", "line 1: 'scan' is no image"),
        ("id,label\ngone,1\na,2\n", "line 2: 'gone' is no image"),
        ("id,label\ngone,cat\na,dog\n", "line 2: 'gone' is no image"),
        ("id,label\ngone,1\nlost,2\n", "root="),
        ("id,label\ngone,cat\nlost,dog\n", "root="),
        ("gone.png,1\n", "Line 1 names 'gone.png'"),
    ],
)
def test_unclear_image_lists_name_the_cause(tmp_path, text, message):
    write(tmp_path / "a.png", flat(0))
    with pytest.raises((ValueError, FileNotFoundError), match=rf"labels\.csv.*{message}"):
        Images(saved(tmp_path, text))


def read(*arguments, **options):
    images = Images(*arguments, **options)
    return [number_of(image) for image, _ in images], images.targets.tolist()


@pytest.fixture
def kaggle(tmp_path):
    for number in range(3):
        write(tmp_path / "train" / f"{number}.png", flat(number))
    write(tmp_path / "test" / "7.png", flat(7))
    return tmp_path


def test_an_id_is_the_one_image_of_that_name(kaggle):
    file = saved(kaggle, ",id,label\n0,2,0\n1,0,1\n2,1,1\n")
    assert read(file) == ([2, 0, 1], [0, 1, 1])
    assert read(saved(kaggle, "2 -1\n0 -1\n", "list.txt")) == ([2, 0], [-1, -1])
    with pytest.raises(ValueError, match="2 columns name images"):
        Images(saved(kaggle, "2,0\n0,1\n", "bare.csv"))
    write(kaggle / "test" / "0.png", flat(9))
    with pytest.raises(ValueError, match=r"line 3: '0' may be .*test.* or .*train.*root="):
        Images(file)
    assert read(file, root=kaggle / "train") == ([2, 0, 1], [0, 1, 1])
    write(kaggle / "train" / "1.jpg", flat(9))
    with pytest.raises(ValueError, match=r"line 4: '1' may be .*1\.jpg or .*1\.png"):
        Images(file, root=kaggle / "train")


def test_files_with_no_known_extension_are_no_titles(kaggle):
    write(kaggle / "scan", flat(4))
    write(kaggle / "scan.raw", flat(5))
    file = saved(kaggle, "scan,cat\nscan.raw,cat\ntrain/1.png,dog\n")
    assert read(file) == ([4, 5, 1], [0, 0, 1])


def test_what_may_have_been_misread_is_reported(kaggle):
    with pytest.warns(StokerWarning, match="line 1: .* taken for a title"):
        Images(saved(kaggle, "photo,breed\nscan,cat\ntrain/1.png,dog\n"))
    with pytest.warns(StokerWarning, match="line 1: '1,2' .* read as a decimal"):
        assert read(saved(kaggle, "train/1.png\t1,2\ntrain/2.png\t3\n"))[1] == [1.2, 3]


@pytest.mark.parametrize("form", ["file", "frame", "dict"])
def test_the_user_names_the_columns(kaggle, video, form):
    columns = {"photo": [2, 0, 1, 0], "x": [3, 4, 5, 2], "y": [1, 1, 9, 6], "breed": NAMES}
    table = columns if form == "dict" else pd.DataFrame(columns, index=[9, 8, 7, 6])
    if form == "file":
        table = saved(kaggle / "meta", "Our dogs,as,of,last,year\n" + table.to_csv())
    options = {"root": kaggle / "train", "path_column": "photo"}
    assert read(table, **options, label_column=["x", "y"]) == ([2, 0, 1, 0], PAIRS)
    assert read(table, **options, label_column=["x"])[1] == [[3], [4], [5], [2]]
    assert read(table, **options, label_column="Y")[1] == [1, 1, 9, 6]
    assert Images(table, **options, label_column="breed").classes == sorted(NAMES)
    assert Images(table, **options, label_column=[]).classes == ["train"]
    with pytest.raises(ValueError, match=r"label_column names 'bred'.*'breed': 'walk'"):
        Images(table, **options, label_column="bred")
    with pytest.raises(ValueError, match=r"label_column=.*'breed': 'walk'"):
        Images(table, **options)
    if form == "file":
        table = saved(kaggle, pd.DataFrame(columns).to_csv())
    assert labels_of(video, table, label_column=["x", "y"]) == PAIRS
    assert labels_of(video, table, label_column="breed") == NAMES


def test_columns_by_position_and_tables_in_memory(kaggle, monkeypatch):
    file = saved(kaggle, "train/1.png 1 0 0\ntrain/2.png 0 1 0\n")
    assert read(file, label_column=[1, 2, 3]) == ([1, 2], [[1, 0, 0], [0, 1, 0]])
    monkeypatch.chdir(kaggle)
    paths = ["train/1.png", "train/2.png"]
    assert Images({"image": paths, "label": ["NA", "EU"]}).classes == ["EU", "NA"]
    assert read(pd.DataFrame({"image": paths, "box": [[1, 2], [3, 4]]}))[1] == [[1, 2], [3, 4]]
    assert read(dict.fromkeys(paths, (0, 1))) == ([1, 2], [[0, 1], [0, 1]])
    assert read([("2", 5), ("1.png", 6)], root="train") == ([2, 1], [5, 6])
    for labels in ([1, None], ["cat", None], pd.array([1, None])):
        with pytest.raises(ValueError, match=r"row 1: .* missing label"):
            Images(pd.DataFrame({"image": paths, "label": labels}))
    with pytest.raises(ValueError, match=r"one length .*\[2, 1\]"):
        Images({"image": paths, "label": [1]})
    with pytest.raises(ValueError, match="need a table"):
        Images("train", label_column="label")
    with pytest.raises(ValueError, match="is neither"):
        Images("train", root="test")


def test_no_image_of_a_folder_is_left_out_in_silence(kaggle):
    write(kaggle / "train" / "thumbs" / "0.png", flat(0))
    with pytest.warns(StokerWarning, match=r"3 images, such as 0\.png, are left out.*thumbs"):
        assert len(Images(kaggle / "train")) == 1
    write(kaggle / "test" / "8.gif", flat(8))
    for location in (kaggle, kaggle / "test", kaggle / "tes?"):
        with pytest.warns(StokerWarning, match=r"1 images, such as .*8\.gif, are left out"):
            Images(location)


def test_rows_that_name_their_videos_may_come_in_any_order(video, tmp_path):
    paths = [write(tmp_path / name, video.read_bytes()) for name in ("a.mp4", "b.mp4")]
    for names in (("b.mp4", "a.mp4"), ("b", "a"), ("C:\\clips\\b.mp4", "C:\\clips\\a.mp4")):
        file = saved(tmp_path, "video,score\n{},7\n{},5\n".format(*names))
        assert labels_of(paths, file) == [5] * 4 + [7] * 4
    rows = [("ab"[n // 4], n % 4, n) for n in range(8)][::-1]
    table = pd.DataFrame(rows, columns=["video", "frame", "label"])
    assert labels_of(paths, table) == list(range(8))
    with pytest.raises(ValueError, match="line 3: 'c' names 0 of the videos"):
        Video(paths, saved(tmp_path, "video,label\na,1\nc,2\n"))
    with pytest.raises(ValueError, match=r"no row for .*b\.mp4"):
        Video(paths, saved(tmp_path, "video,label\na,1\na,2\n"))
