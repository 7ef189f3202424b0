"""From pictures or ready features to a head's descriptions, with the caches on the way."""
