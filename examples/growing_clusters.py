"""Where one kind of cell outgrows another, a balanced map changes cells' kinds. An unbalanced one shows the growth."""

import matplotlib.pyplot as plt
import numpy as np

import monge_dist

random = np.random.default_rng(0)
centres = np.array([[0, 0], [0, 8], [0, 16]])
x = centres[random.choice(3, 900, p=[0.6, 0.3, 0.1])] + random.standard_normal((900, 2))
y = centres[random.choice(3, 900, p=[0.1, 0.3, 0.6])] + random.standard_normal((900, 2)) + [2, 0]

figure, panels = plt.subplots(1, 2, figsize=(9, 5), sharey=True, layout="constrained")
for panel, unbalanced in zip(panels, (False, True), strict=True):
    T = monge_dist.fit(x, y, unbalanced=unbalanced)
    panel.scatter(*y.T, s=5, c="0.75")
    dots = panel.scatter(*x.T, s=6, c=T.mass(x).log10(), cmap="coolwarm", vmin=-1, vmax=1)
    panel.quiver(*x[:40].T, *(T(x).numpy() - x)[:40].T, angles="xy", scale_units="xy", scale=1, width=0.004)
    panel.set_title("unbalanced" if unbalanced else "balanced")
figure.colorbar(dots, label="log₁₀ of the mass")
figure.savefig("growing_clusters.png")
