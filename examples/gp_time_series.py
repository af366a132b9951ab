"""A float32 time series on which stock GPyTorch fails, and one added line succeeds. Saves gp_time_series.png."""

import warnings

import gpytorch
import torch
from linear_operator.utils.errors import NotPSDError
from matplotlib.figure import Figure

from pairkit.gpytorch import accelerate


class Model(gpytorch.models.ExactGP):
    def __init__(self, hours, readings):
        super().__init__(hours, readings, gpytorch.likelihoods.GaussianLikelihood().initialize(noise=0.01))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel().initialize(lengthscale=3.0))

    def forward(self, hours):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(hours)), self.kernel(hours))


def fit_and_predict(hours, readings, new_hours):
    model = Model(hours, readings)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(30):
        optimiser.zero_grad()
        (-mll(model(hours), readings)).backward()
        optimiser.step()
    with torch.no_grad():
        posterior = model.eval()(new_hours)
        return posterior.mean, *posterior.confidence_region()


def tide(hours):
    return torch.sin(2 * torch.pi * hours / 12.42) + 0.4 * torch.sin(2 * torch.pi * hours / 23.93)


# A gauge is read for two days, and again a year later, with a six-hour outage each time.
torch.manual_seed(0)
starts = torch.tensor([[0.0], [8760.0]])
hours = (starts + torch.cat([torch.arange(0, 20, 0.25), torch.arange(26, 48, 0.25)])).flatten()
readings = tide(hours) + 0.1 * torch.randn(len(hours))
grid = starts + torch.linspace(0, 52, 200)

try:
    with warnings.catch_warnings(action="ignore"):
        fit_and_predict(hours, readings, grid.flatten())
except NotPSDError as error:
    print(f"Stock GPyTorch: NotPSDError: {error}")

with accelerate():  # the added line
    mean, low, high = (values.view_as(grid) for values in fit_and_predict(hours, readings, grid.flatten()))
print(f"With accelerate(): the median error against the true tide is {(mean - tide(grid)).abs().median():.3f}")

figure = Figure(figsize=(9, 3.4), layout="constrained")
figure.suptitle("An exact GP in float32, with pairkit.gpytorch.accelerate()")
for visit, axes in enumerate(figure.subplots(1, 2, sharey=True)):
    axes.fill_between(grid[visit], low[visit], high[visit], alpha=0.25, linewidth=0, label="±2 standard deviations")
    axes.plot(grid[visit], mean[visit], label="posterior mean")
    axes.plot(grid[visit], tide(grid[visit]), "--", color="tab:orange", linewidth=1, label="true tide")
    axes.plot(hours.view(2, -1)[visit], readings.view(2, -1)[visit], "k.", markersize=2, label="readings")
    axes.set(xlabel="hours", ylabel="" if visit else "water level (m)")
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig("gp_time_series.png", dpi=100)
print("Saved gp_time_series.png")
