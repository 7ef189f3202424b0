"""Episodic training, in the shape of learn2learn's ProtoNet example. `--head metaoptnet` makes it MetaOptNet.

python examples/learn2learn_protonet.py OMNIGLOT --head gemd_t
"""

import learn2learn as l2l
import torch
from learn2learn_tasks import parser, seed, tasksets

import gemd_plugin as gp
from gemd_plugin.adapters.learn2learn import fast_adapt


def main(args):
    seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_tasks, test_tasks = tasksets(args)
    features = l2l.vision.models.CNN4Backbone(hidden_size=32, channels=1)
    model = gp.FewShotModel(features, head=args.head).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for iteration in range(args.iterations):
        loss, accuracy = fast_adapt(model, train_tasks.sample(), args.shots)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if iteration % 20 == 0:
            print(f"iteration {iteration}: loss {loss.item():.3f}, accuracy {accuracy.item():.1%}")

    model.eval()
    with torch.no_grad():
        accuracies = [fast_adapt(model, test_tasks.sample(), args.shots)[1] for _ in range(args.test_tasks)]
    print(f"test accuracy: {torch.stack(accuracies).mean().item():.1%}")
    if args.out:
        # Record how the images were prepared: (x - 1) / -1 inverts them.
        gp.save_checkpoint(model, args.out, preprocessing={"size": 28, "resize": "squash", "mean": 1, "std": -1})


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--out", help="a checkpoint to write")
    main(flags.parse_args())
