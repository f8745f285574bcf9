"""One map from a control population to every dose, trained on four doses and asked for those between."""

import matplotlib.pyplot as plt
import numpy as np

import monge_dist

random = np.random.default_rng(0)


def treated(doses):
    """The cells drift with the dose, and part into two kinds."""
    x = random.standard_normal((len(doses), 2))
    return x + doses[:, None] * np.c_[np.full(len(x), 6), 3 * np.tanh(4 * x[:, 1])]


doses = random.choice([0, 0.3, 0.7, 1], 4000)
T = monge_dist.fit(random.standard_normal((2000, 2)), treated(doses), target_condition=doses)

control = random.standard_normal((600, 2))
figure, panels = plt.subplots(1, 3, figsize=(10, 3.4), sharex=True, sharey=True, layout="constrained")
for panel, dose in zip(panels, (0.15, 0.5, 0.85), strict=True):
    panel.scatter(*treated(np.full(600, dose)).T, s=6, c="0.7", label="true")
    panel.scatter(*T(control, condition=dose).T, s=4, c="tab:red", label="foretold")
    panel.set_title(f"dose {dose}")
panels[0].legend()
figure.savefig("dose_response.png")
