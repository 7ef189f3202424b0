"""learn2learn's Lightning modules (ProtoNet, MetaOptNet, MAML and ANIL), in the shape of its example.

python examples/learn2learn_lightning.py OMNIGLOT --algorithm metaoptnet --head gemd_t
"""

import learn2learn as l2l
import pytorch_lightning as pl
from learn2learn.utils.lightning import EpisodicBatcher
from learn2learn_tasks import parser, seed, tasksets

from gemd_plugin.adapters.learn2learn import (
    LightningANIL,
    LightningMAML,
    LightningMetaOptNet,
    LightningPrototypicalNetworks,
)

ALGORITHMS = {
    "protonet": LightningPrototypicalNetworks,
    "metaoptnet": LightningMetaOptNet,
    "maml": LightningMAML,
    "anil": LightningANIL,
}


def main(args):
    seed(args.seed)
    train_tasks, test_tasks = tasksets(args)
    features = l2l.vision.models.CNN4Backbone(hidden_size=32, channels=1)
    algorithm = ALGORITHMS[args.algorithm](
        features,
        head=args.head,
        image_size=28,
        lr=3e-3,
        train_ways=args.ways,
        train_shots=args.shots,
        train_queries=args.queries,
        test_ways=args.ways,
        test_shots=args.shots,
        test_queries=args.queries,
    )

    trainer = pl.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(algorithm, EpisodicBatcher.epochify(train_tasks, args.iterations))
    results = trainer.test(algorithm, EpisodicBatcher.epochify(test_tasks, args.test_tasks), verbose=False)
    print(f"test accuracy: {results[0]['test_accuracy']:.1%}")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--algorithm", choices=ALGORITHMS, default="protonet")
    main(flags.parse_args())
