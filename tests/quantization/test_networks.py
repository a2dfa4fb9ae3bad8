import pytest

from foxfire import quantization
from foxfire_server.checking.comparison import relative_error
from tests.quantization.networks import NETWORKS, Network
from tests.support.graphs import run_model

# A sum in another order can move a rounded value by one step: 2**-10 of it in float16, and 1/255 of its range in int8.
TOLERANCES = {"float32": 1e-4, "float16": 2**-9, "int8": 2 / 255}


def in_precision(network, precision):
    if precision == "int8":
        return quantization.quantize(network.model, quantization.profile(network.model, network.feed), mode="static")
    return network.model if precision == "float32" else quantization.convert(network.model, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_backends_agree_and_so_do_copies(name, precision):
    network = Network(NETWORKS[name], copies=3)
    model = in_precision(network, precision)
    compiled, interpreted = (run_model(model, network.feed, backend) for backend in ("cpu", "interpreter"))
    assert relative_error(compiled, interpreted) <= TOLERANCES[precision]
    for copies in compiled, interpreted:
        assert len({each.tobytes() for each in copies}) == 1
    assert relative_error(interpreted, run_model(network.model, network.feed)) <= 5 * TOLERANCES[precision]
