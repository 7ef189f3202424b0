"""ANIL, in the shape of learn2learn's example: the inner loop adapts the head alone.

python examples/learn2learn_anil.py OMNIGLOT --head gemd_t
"""

import learn2learn as l2l
import torch
from learn2learn_tasks import parser, seed, tasksets

import gemd_plugin as gp
from gemd_plugin.adapters.learn2learn import adaptable, fast_adapt


def main(args):
    seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_tasks, test_tasks = tasksets(args)
    features = l2l.vision.models.CNN4Backbone(hidden_size=32, channels=1)
    model = gp.FewShotModel(features, head=args.head, image_size=28).to(device)
    head = l2l.algorithms.MAML(adaptable(model.head), lr=0.1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def run_task(tasks):
        steps = args.adaptation_steps
        return fast_adapt(head.clone(), tasks.sample(), args.shots, adaptation_steps=steps, features=model.features)

    for iteration in range(args.iterations):
        optimizer.zero_grad()
        for _ in range(args.meta_batch_size):
            loss, accuracy = run_task(train_tasks)
            loss.backward()
        for parameter in model.parameters():
            parameter.grad /= args.meta_batch_size
        optimizer.step()
        if iteration % 20 == 0:
            print(f"iteration {iteration}: loss {loss.item():.3f}, accuracy {accuracy.item():.1%}")

    model.eval()
    accuracies = [run_task(test_tasks)[1] for _ in range(args.test_tasks)]
    print(f"test accuracy: {torch.stack(accuracies).mean().item():.1%}")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--meta-batch-size", type=int, default=1, help="tasks per training step")
    flags.add_argument("--adaptation-steps", type=int, default=1, help="steps of the inner loop")
    main(flags.parse_args())
