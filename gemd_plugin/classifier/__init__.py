"""A classifier for a user's photos.

Start with estimator.py, the public class, and fitted.py, the value that it holds. gallery.py keeps the photos'
descriptions, and decision.py fits the head on them. The other files each serve one method or command.
"""
