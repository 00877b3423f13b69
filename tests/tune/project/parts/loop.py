import gc
import random

import numpy as np
import torch
from torch.nn.functional import mse_loss


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.randn(8) + index / 48 + random.random() + np.random.rand(), torch.tensor([index % 2.0])


def one_epoch(model, optimizer, loader):
    for number, (x, y) in enumerate(loader):
        loss = mse_loss(model(x), y)
        loss.backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
            gc.collect()
