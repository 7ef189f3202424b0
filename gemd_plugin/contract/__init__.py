"""What a head is: a descriptor of single images, and a classifier that is fitted on one episode's descriptions."""

from gemd_plugin.contract.checks import MAX_SUPPORT, check_support_size, encode_labels
from gemd_plugin.contract.classifier import Classifier, State, Support
from gemd_plugin.contract.head import Head, Maps
from gemd_plugin.contract.modes import evaluating, learning

__all__ = [
    "MAX_SUPPORT",
    "Classifier",
    "Head",
    "Maps",
    "State",
    "Support",
    "check_support_size",
    "encode_labels",
    "evaluating",
    "learning",
]
