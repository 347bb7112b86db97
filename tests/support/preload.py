"""What the server that forks the tests' ranks does once, so that no rank has to."""

import gc

import torch._dynamo
import torch.distributed.checkpoint.state_dict  # noqa: F401

import ccdd.commands.train
import ccdd.training.run  # noqa: F401
from ccdd.commands.config import read_request
from tests.support import shortcuts  # noqa: F401
from tests.support.runs import SMALL

read_request("train", SMALL)  # Hydra finds its plug-ins and builds its parser
gc.freeze()  # a collection in a rank would copy every page of these modules
