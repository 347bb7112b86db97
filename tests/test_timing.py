import sys

import torch

import ccdd
from results.timing.stopwatch import in_network


def test_the_stopwatch_tells_the_networks_arithmetic_from_the_rest(trained):
    found = {}

    def look(name):
        return lambda *_: found.update({name: in_network(sys._getframe())})

    model, weight = ccdd.load(trained), torch.ones(1, requires_grad=True)
    model.denoiser.embedding.register_forward_hook(look("forward"))
    model.denoiser.register_forward_hook(look("sampler"))
    model.generate(steps=1)
    weight.register_hook(look("backward"))
    weight.sum().backward()
    torch.optim.SGD([weight]).step(look("optimizer"))
    assert found == {"forward": True, "sampler": False, "backward": True, "optimizer": True}
