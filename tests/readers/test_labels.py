import pytest

from stoker.readers import Images, Video
from tests.readers.data import flat, write, write_video


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "v.mp4", 4)


def labels_of(video, path):
    return [getattr(label, "tolist", lambda x=label: x)() for _, label in Video(video, path)]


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
        ("label\nn/a\n2\n3\n4\n", r"line 2 \('n/a'\), has 3 labels"),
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
        ("gone.png,1\n", "Line 1 names 'gone.png'"),
    ],
)
def test_unclear_image_lists_name_the_cause(tmp_path, text, message):
    write(tmp_path / "a.png", flat(0))
    with pytest.raises((ValueError, FileNotFoundError), match=rf"labels\.csv.*{message}"):
        Images(saved(tmp_path, text))
