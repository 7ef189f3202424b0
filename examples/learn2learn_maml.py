"""MAML, in the shape of learn2learn's example: the inner loop adapts the whole network to the head's loss.

python examples/learn2learn_maml.py OMNIGLOT --head gemd_t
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
    features = l2l.vision.models.OmniglotCNN(args.ways, hidden_size=32).features
    model = gp.FewShotModel(features, head=args.head).to(device)
    maml = l2l.algorithms.MAML(model, lr=0.01)
    optimizer = torch.optim.Adam(maml.parameters(), lr=3e-3)

    def run_task(tasks):
        return fast_adapt(maml.clone(), tasks.sample(), args.shots, adaptation_steps=args.adaptation_steps)

    for iteration in range(args.iterations):
        optimizer.zero_grad()
        for _ in range(args.meta_batch_size):
            loss, accuracy = run_task(train_tasks)
            loss.backward()
        for parameter in maml.parameters():
            parameter.grad /= args.meta_batch_size
        optimizer.step()
        if iteration % 20 == 0:
            print(f"iteration {iteration}: loss {loss.item():.3f}, accuracy {accuracy.item():.1%}")

    maml.eval()
    accuracies = [run_task(test_tasks)[1] for _ in range(args.test_tasks)]
    print(f"test accuracy: {torch.stack(accuracies).mean().item():.1%}")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--meta-batch-size", type=int, default=1, help="tasks per training step")
    flags.add_argument("--adaptation-steps", type=int, default=1, help="steps of the inner loop")
    main(flags.parse_args())
