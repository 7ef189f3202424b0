# The same network and schedule, trained for pooled features.
extends: cifar-fs-cpu
head: rfs
