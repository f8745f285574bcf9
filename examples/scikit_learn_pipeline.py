"""Undo a sensor's distortion without pairs, so that a linear model fits again."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import monge_dist

random = np.random.default_rng(0)
reference = random.standard_normal((3000, 2))  # from a good sensor, with no labels
true = random.standard_normal((4000, 2))
measured, labels = np.exp(true), true @ (1, -2)  # other samples, through a bad one

models = {
    "Ridge": Ridge(),
    "MongeTransport, then Ridge": make_pipeline(monge_dist.MongeTransport(target=reference), Ridge()),
}
figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
for panel, (name, model) in zip(panels, models.items(), strict=True):
    model.fit(measured[:3000], labels[:3000])
    panel.scatter(labels[3000:], model.predict(measured[3000:]), s=3)
    panel.set(title=f"{name}: R² = {model.score(measured[3000:], labels[3000:]):.2f}", xlabel="label")
panels[0].set_ylabel("prediction")
figure.savefig("scikit_learn_pipeline.png")
