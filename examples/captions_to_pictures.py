"""Text to image without pairs, on the drawn shapes that ship with the package. It downloads CLIP."""

import matplotlib.pyplot as plt

import monge_dist

T = monge_dist.fit("builtin:shards", "builtin:shards", "cosine")  # a set's captions, and its other rows' images

captions = ["a red circle", "a blue star", "a green square", "a yellow triangle", "a black cross"]
pictures = monge_dist.load_decoder("builtin:decoder", T)(T(captions))

figure, panels = plt.subplots(1, len(captions), figsize=(10, 2.4), layout="constrained")
for panel, caption, picture in zip(panels, captions, pictures, strict=True):
    panel.imshow(picture)
    panel.set(title=caption, xticks=[], yticks=[])
figure.savefig("captions_to_pictures.png")
