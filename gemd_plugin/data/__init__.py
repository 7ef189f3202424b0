"""Images, their preprocessing, and the episodes drawn from them."""
