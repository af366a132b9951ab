"""Fits the textbook model of the CO2 at Mauna Loa, and forecasts years that it has not seen. Saves mauna_loa.png.

The weekly readings are Keeling and Whorf's, as statsmodels ships them. The kernel is that of Rasmussen and Williams,
Gaussian Processes for Machine Learning, section 5.4.3.
"""

import torch
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import pairkit as pk

readings = co2.load_pandas().data.co2.dropna()
years = torch.tensor((readings.index.year + (readings.index.day_of_year - 1) / 365.25).to_numpy())[:, None]
ppm = torch.tensor(readings.to_numpy())
seen = years[:, 0] < 1992
level = ppm[seen].mean()
x, y = years[seen], ppm[seen] - level

trend = 66.0**2 * pk.RBF(67.0)
# Learnable fits plain numbers and leaves tensors alone, so the period stays at one year.
seasons = 2.4**2 * pk.RBF(90.0) * pk.Periodic(1.3, period=torch.tensor(1.0))
irregularities = 0.66**2 * pk.RationalQuadratic(1.2, alpha=0.78)
weather = 0.18**2 * pk.RBF(0.134)
kernel = pk.Learnable(trend + seasons + irregularities + weather).double()
log_noise = torch.tensor(0.19**2, dtype=torch.float64).log().requires_grad_()

optimiser = torch.optim.LBFGS([*kernel.parameters(), log_noise], max_iter=20, line_search_fn="strong_wolfe")


def loss():
    optimiser.zero_grad()
    value = -pk.gp_log_likelihood(x, y, kernel, log_noise.exp()) / len(y)
    value.backward()
    return value.detach()


before = optimiser.step(loss)
print(f"Negative log-likelihood of a reading: {before:.3f} before fitting, {loss():.3f} after")

with torch.no_grad():
    noise = log_noise.exp()
    posterior = pk.gp_posterior(x, y, kernel, noise)
    forecast, _ = posterior.predict(years[~seen])
    grid = torch.linspace(1980, 2010, 1500, dtype=torch.float64)
    mean, variance = posterior.predict(grid[:, None])
    mean, spread = mean + level, 2 * (variance + noise).sqrt()
    print(f"Error of a reading left out: {(posterior.leave_one_out()[0] - y).square().mean().sqrt():.2f} ppm")
    print(f"Error over the next ten years: {(forecast + level - ppm[~seen]).square().mean().sqrt():.2f} ppm")

figure = Figure(figsize=(9, 3.8), layout="constrained")
axes = figure.subplots()
axes.fill_between(grid, mean - spread, mean + spread, alpha=0.25, linewidth=0, label="±2 standard deviations")
axes.plot(grid, mean, linewidth=1, label="posterior mean")
axes.plot(x[:, 0], ppm[seen], "k.", markersize=1.5, label="readings that it was fitted to")
axes.plot(years[~seen, 0], ppm[~seen], ".", color="tab:orange", markersize=1.5, label="later readings")
axes.set(xlim=(1980, 2010), ylim=(330, 400), xlabel="year", ylabel="CO₂ (ppm)", title="CO₂ at Mauna Loa")
axes.legend(frameon=False, markerscale=4)
figure.savefig("mauna_loa.png", dpi=100)
print("Saved mauna_loa.png")
