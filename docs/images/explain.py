"""Writes the photos of explain.jpg into the current folder. It needs scikit-image. Then draw the picture:

gemd explain samples cat-turned.png coffee-turned.png --head gemd_m gemd_t --crop --out explain.jpg
"""

from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

photos = {name: Image.fromarray(getattr(data, name)()) for name in ("astronaut", "cat", "coffee", "rocket")}
for name, photo in photos.items():
    Path("samples", name).mkdir(parents=True)
    photo.save(f"samples/{name}/{name}.png")
for name, angle in (("cat", 20), ("coffee", -20)):
    inset = ImageOps.mirror(photos[name]).convert("RGBA").resize((330, 220))
    inset, scene = inset.rotate(angle, Image.BICUBIC, expand=True), photos["rocket"].copy()
    scene.paste(inset, (130, 70), inset)
    scene.save(f"{name}-turned.png")
