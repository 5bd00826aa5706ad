"""DecodeBatch with the real decoders on the CPU, and on a simulated GPU whose kernels run late."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torchvision.io import ImageReadMode, decode_jpeg

from stoker import DataLoader, StokerWarning
from stoker.readers import DecodeBatch, Images
from stoker.readers.images import decode_batch
from tests.readers.data import encode, mean_error, picture, write
from tests.readers.test_images import BAD, PHOTO, PNG, oriented

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")


class Gpu:
    """One stream whose kernels run only when it is waited for, and an allocator that reuses memory.

    Like nvJPEG, `decode` takes freed memory and writes it at once, from outside that stream.
    """

    def __init__(self):
        self.queued = []
        self.freed = []
        self.sums = []
        self.decoded = []  # the number of files in each call that succeeded
        self.refuses = lambda data: False

    def queue_a_read_and_free(self):
        memory = torch.ones(8)
        self.queued.append(lambda: self.sums.append(memory.sum().item()))
        self.freed.append(memory)

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()

    def decode(self, files, mode, device):
        assert device.type == "cuda"
        if any(self.refuses(file.numpy().tobytes()) for file in files):
            raise RuntimeError("nvjpegDecodeBatched failed")
        while self.freed:
            self.freed.pop().zero_()
        self.queue_a_read_and_free()  # the resize that follows
        self.decoded.append(len(files))
        applies_exif = mode == "RGB"  # as TorchCodec always does
        return decode_jpeg(files, ImageReadMode.RGB, "cpu", applies_exif)


@pytest.fixture(params=["torchvision", "torchcodec"])
def gpu(request, monkeypatch):
    gpu = Gpu()
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **{**k, "device": "cpu"}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu)
    if request.param == "torchvision":
        monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
        monkeypatch.setattr("torchvision.io.decode_jpeg", gpu.decode)
    else:
        decoders = SimpleNamespace(decode_jpeg=gpu.decode)
        monkeypatch.setitem(sys.modules, "torchcodec.decoders", decoders)
        monkeypatch.delattr("torchvision.io.decode_jpeg")
    return gpu


def dataset(folder, files):
    return Images([write(folder / f"{n}.jpg", data) for n, data in enumerate(files)], 32)


def packets(images):
    return [packet for packet, _ in images.encoded()]


def worst_error(batch, images):
    return max(mean_error(ours, theirs) for ours, (theirs, _) in zip(batch, images, strict=True))


def test_batched_decoding_gives_the_same_crops(tmp_path):
    files = [*map(oriented, range(1, 9)), PNG, encode(picture().convert("CMYK"))]
    files.append(encode(picture().convert("L")))
    pairs = [(write(tmp_path / f"{n}.jpg", data), n) for n, data in enumerate(files)]
    images = Images(pairs, (40, 56), "random", True)

    def batch(dataset, **options):
        torch.manual_seed(0)
        (only,) = DataLoader(dataset, len(files), schedule="sample", **options)
        return only

    expected, _ = batch(images)
    decoded, labels = batch(images.encoded(), num_workers=2, batch_transform=DecodeBatch("cpu"))
    assert labels.tolist() == list(range(len(files)))
    assert decoded.dtype == torch.uint8
    assert max(map(mean_error, decoded, expected)) < 1.5
    assert torch.equal(decoded[8:10], expected[8:10])


def test_decoding_leaves_the_memory_of_queued_kernels_alone(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_batch, "MAX_PIXELS_AT_ONCE", 2 * 320 * 240)
    images = dataset(tmp_path, [PHOTO, oriented(6), oriented(3), PHOTO])
    decode = DecodeBatch("cuda")
    for _ in range(3):
        gpu.queue_a_read_and_free()  # the last step's backward pass
        assert worst_error(decode(packets(images)), images) < 2
    gpu.synchronize()
    assert gpu.decoded == [1] + [2] * 6
    assert gpu.sums == [8] * 10


def test_a_missing_nvjpeg_is_reported_once(gpu, tmp_path):
    gpu.refuses = lambda data: True
    images = dataset(tmp_path, [PHOTO] * 2)
    decode = DecodeBatch("cuda")
    with pytest.warns(StokerWarning, match="nvjpegDecodeBatched failed.*one CPU core") as caught:
        batches = [decode(packets(images)) for _ in range(3)]
    assert sum(warning.category is StokerWarning for warning in caught) == 1
    assert worst_error(batches[-1], images) == 0


def test_a_torchvision_that_takes_no_list_decodes_file_by_file(tmp_path, monkeypatch):
    decoded = []

    def decode_one(file, mode, device):
        if not isinstance(file, torch.Tensor):
            raise RuntimeError("Expected a value of type 'Tensor' for argument 'data'")
        decoded.append(file)
        return decode_jpeg(file, mode, device)

    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    monkeypatch.setattr("torchvision.io.decode_jpeg", decode_one)
    images = dataset(tmp_path, [PHOTO, oriented(6), oriented(3)])
    assert worst_error(DecodeBatch("cpu")(packets(images)), images) < 2
    assert len(decoded) == 1 + len(images)  # the first is the trial


def test_an_odd_file_alone_is_decoded_on_the_cpu(gpu, tmp_path):
    odd = encode(picture(seed=1))
    gpu.refuses = odd.__eq__
    images = dataset(tmp_path, [PHOTO] * 5 + [odd] + [PHOTO] * 2)
    decode = DecodeBatch("cuda")
    with pytest.warns(StokerWarning, match=r"5\.jpg on cuda .*on the CPU"):
        decode(packets(images))
    gpu.decoded.clear()
    assert worst_error(decode(packets(images)), images) < 2
    assert sum(gpu.decoded) == 7


def test_a_bad_file_is_named(gpu, tmp_path):
    gpu.refuses = BAD["spliced"][0].__eq__
    images = dataset(tmp_path, [PHOTO, BAD["spliced"][0], BAD["truncated"][0]]).encoded()
    with pytest.raises(OSError, match=r"1\.jpg"):
        DecodeBatch("cuda")([images[0][0], images[1][0]])
    with pytest.raises(OSError, match=r"2\.jpg"):
        images[2]


def test_a_warning_of_the_loop_still_shows_once(tmp_path):
    batch = packets(dataset(tmp_path, [PHOTO]))
    decode = DecodeBatch("cpu")
    decode(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            decode(batch)
            warnings.warn("the loop's own", stacklevel=1)
    assert [str(warning.message) for warning in caught].count("the loop's own") == 1
