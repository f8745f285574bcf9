"""A Gaussian blob onto two moons, with the way between them."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import monge_dist

source = np.random.default_rng(0).normal((0.5, 2.5), 0.4, (3000, 2))
target, _ = make_moons(3000, noise=0.08, random_state=0)

T = monge_dist.fit(source, target)
print(T)

figure, panels = plt.subplots(1, 4, figsize=(12, 3.6), sharex=True, sharey=True, layout="constrained")
for panel, t in zip(panels, (0, 1 / 3, 2 / 3, 1), strict=True):
    panel.scatter(*target.T, s=2, c="0.8")
    panel.scatter(*T.interpolate(source, t).T, s=2, c=source[:, 0], cmap="viridis")
    panel.set_title(f"t = {t:.2f}")
figure.savefig("two_point_clouds.png")
