"""Moves a cloud onto two moons by gradient descent on their Sinkhorn divergence. Saves sinkhorn_flow.png."""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import pairkit as pk

torch.manual_seed(0)
target = torch.tensor(make_moons(400, noise=0.05, random_state=0)[0], dtype=torch.float32)
points = (0.25 * torch.randn(400, 2) + torch.tensor([-0.5, -1.3])).requires_grad_()
colours = points[:, 0].detach().clone()

# A point's gradient is 1 / n times its offset from its destination. So this rate moves it halfway there at each step.
optimiser = torch.optim.SGD([points], lr=0.5 * len(points))
figure = Figure(figsize=(9, 2.7), layout="constrained")
figure.suptitle("A gradient flow of pairkit.sinkhorn_divergence, towards the grey points")
panels = dict(zip((0, 1, 2, 6), figure.subplots(1, 4, sharex=True, sharey=True), strict=True))

for step in range(max(panels) + 1):
    loss = pk.sinkhorn_divergence(points, target, blur=0.05, tol=1e-2)
    if axes := panels.get(step):
        print(f"Step {step}: Sinkhorn {loss:.5f}, Chamfer {pk.chamfer_distance(points, target):.5f}")
        axes.scatter(*target.T, s=14, color="0.8", linewidths=0)
        axes.scatter(*points.detach().T, s=6, c=colours, cmap="viridis", linewidths=0)
        axes.set(title=f"step {step}: {loss:.2g}", aspect="equal", xticks=[], yticks=[])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

figure.savefig("sinkhorn_flow.png", dpi=100)
print("Saved sinkhorn_flow.png")
