"""Verdict: crash. One record is not valid JSON."""

import json

from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __init__(self):
        self.lines = [json.dumps({"label": number}) for number in range(200)]
        self.lines[37] = '{"label": '

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return json.loads(self.lines[index])  # cause


for _ in DataLoader(Records(), batch_size=8, num_workers=2):
    pass
