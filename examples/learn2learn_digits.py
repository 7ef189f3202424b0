"""Meta-train on the digits 0 to 4 and test on 5 to 9, as in learn2learn's ProtoNet example.

python examples/learn2learn_digits.py --head gemd_t
"""

import argparse
import random

import torch
from sklearn.datasets import load_digits

import gemd_plugin as gp
from gemd_plugin.adapters.learn2learn import fast_adapt, import_learn2learn

try:
    l2l = import_learn2learn()
except ImportError as error:
    raise SystemExit(error) from None


def taskset(images, labels, ways, shots, queries):
    dataset = l2l.data.MetaDataset(torch.utils.data.TensorDataset(images, labels))
    transforms = [
        l2l.data.transforms.NWays(dataset, ways),
        l2l.data.transforms.KShots(dataset, shots + queries),
        l2l.data.transforms.LoadData(dataset),
        l2l.data.transforms.RemapLabels(dataset),
    ]
    return l2l.data.Taskset(dataset, transforms)


def main(head, steps, test_tasks, ways=5, shots=5, queries=5):
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    images = torch.nn.functional.interpolate(images, 32, mode="bilinear")
    labels = torch.tensor(digits.target)
    train = taskset(images[labels < 5], labels[labels < 5], ways, shots, queries)
    test = taskset(images[labels >= 5], labels[labels >= 5], ways, shots, queries)

    backbone = gp.create_backbone("resnet12", widths=(8, 16, 32, 32), image_size=32)
    model = gp.FewShotModel(backbone, head=head).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(steps):
        loss, accuracy = fast_adapt(model, train.sample(), shots=shots)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, accuracy {accuracy.item():.1%}")

    model.eval()
    with torch.no_grad():
        accuracies = [fast_adapt(model, test.sample(), shots=shots)[1] for _ in range(test_tasks)]
    print(f"test accuracy on unseen digits: {torch.stack(accuracies).mean().item():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", default="gemd_t")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--test-tasks", type=int, default=50)
    main(**vars(parser.parse_args()))
