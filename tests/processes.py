"""Starts fresh processes cheaply: each is a fork of one server, which has done nothing but import."""

import multiprocessing

FRESH = multiprocessing.get_context("forkserver")
# A program has one server, so this is the only list. DDP and torch.func load Dynamo.
FRESH.set_forkserver_preload(["pairkit.distributed", "pytest", "hypothesis", "scipy.stats", "torch._dynamo"])
