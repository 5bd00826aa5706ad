"""Past a stated limit the refusal is quick and clear, under a cap on memory and processor time."""

import resource

import psutil
import torch

import stoker
from tests.support.processes import isolated, linux_only, run_script


def nested(depth):
    value = torch.zeros(2)
    for _ in range(depth):
        value = {"inner": value}
    return value


def containing_itself():
    sample = {"pixels": torch.zeros(2)}
    sample["parents"] = [sample] * 50
    return sample


class Makes:
    def __init__(self, make, *args):
        self.make, self.args = make, args

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.make(*self.args)


def capped(cases):
    room = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    outcomes = []
    for dataset, options in cases:
        try:
            outcomes.append(len(list(stoker.DataLoader(dataset, 2, **options))))
        except (RecursionError, ValueError) as error:
            outcomes.append("\n".join([str(error), *getattr(error, "__notes__", [])]))
    return outcomes


PLACES = [{}, {"num_workers": 1}, {"num_workers": 2, "schedule": "sample"}]


def test_a_sample_that_contains_itself():
    for text in isolated(capped, [(Makes(containing_itself), options) for options in PLACES]):
        assert "In sample 0, sample['parents'][0] contains itself" in text
        assert len(text) < 10_000


def test_nesting():
    places = [
        *PLACES,
        {"num_workers": 1, "collate_fn": list},
        {"collate_fn": list, "device": "meta"},
    ]
    assert isolated(capped, [(Makes(nested, 100), options) for options in places]) == [2] * 5
    for text in isolated(capped, [(Makes(nested, 100_000), options) for options in places]):
        assert "nested over 100 levels deep" in text


def test_too_many_workers_or_threads():
    cases = [(range(4), {name: 10**9}) for name in ("num_workers", "threads")]
    assert all("1024" in text for text in isolated(capped, cases))


@linux_only
def test_a_torch_that_lacks_a_private_name_gets_one_warning_and_its_own_loader(tmp_path):
    stdout, stderr = run_script(
        tmp_path,
        """
        import torch

        del torch._C._storage_Use_Count, torch.utils.data._utils.collate.collate_numpy_array_fn
        import stoker

        torch.multiprocessing.set_start_method("fork")
        for workers in (0, 2):
            iterator = iter(stoker.DataLoader(range(3), 2, num_workers=workers))
            print(type(iterator).__module__, [batch.tolist() for batch in iterator])
        try:
            stoker.DataLoader(range(3), batch_transform=abs)
        except RuntimeError as error:
            print(str(error)[:41])
        """,
    )
    assert stdout.splitlines() == [
        *["torch.utils.data.dataloader [[0, 1], [2]]"] * 2,
        "device= and batch_transform= cannot work ",
    ]
    assert stderr.count("StokerWarning") == 1
    assert "torch._C._storage_Use_Count" in stderr
