import my_ideas  # noqa: F401

from ccdd.testing import BackboneContract


class TestConvolutions(BackboneContract):
    backbone = "convolutions"
