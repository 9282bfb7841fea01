"""FedAvg of ResNet-18 under Flower's SecAgg+. It runs in its own environment.

    flower_secagg.py CLIENTS ROUNDS SHARES IMAGES

SecAgg+ is a workflow, which the legacy gRPC API does not have, so this is Flower's simulation on
Ray. With no IMAGES, a nudge takes the place of training.
"""

import functools
import sys

import torch
import torchvision
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from torch.nn.functional import cross_entropy


@functools.cache
def _model():
    """Each process builds it once."""
    torch.set_num_threads(1)
    return torchvision.models.resnet18(num_classes=10)


def _floats():
    """SecAgg+ quantises floats, so BatchNorm's counters stay behind."""
    return [t.numpy() for t in _model().state_dict().values() if t.is_floating_point()]


class Site(NumPyClient):
    def fit(self, parameters, config):
        if not (images := config["images"]):
            return [array + 1e-6 for array in parameters], 16, {}
        for own, given in zip(_floats(), parameters, strict=True):
            own[...] = given
        optimizer = torch.optim.SGD(_model().parameters(), 0.03, 0.8)
        x, y = torch.rand(images, 3, 32, 32), torch.arange(images) % 10
        for rows in torch.randperm(images).split(32):
            optimizer.zero_grad()
            cross_entropy(_model()(x[rows]), y[rows]).backward()
            optimizer.step()
        return _floats(), images, {}


def make_site(context):
    return Site().to_client()


def main(clients, rounds, shares, images):
    # Ray then sends `make_site` by its name, and each worker keeps its model.
    import flower_secagg
    from flwr.simulation import run_simulation

    class Strategy(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            # A halted or short round would be a quick one.
            assert len(results) == clients
            print(f"Round {server_round}/", flush=True)
            # Each result is the unmasked mean already, which FedAvg would average again.
            return results[0][1].parameters, {}

        def evaluate(self, server_round, parameters):
            return None

    server = ServerApp()

    @server.main()
    def serve(grid, context):
        strategy = Strategy(
            fraction_evaluate=0,
            min_fit_clients=clients,
            min_available_clients=clients,
            initial_parameters=ndarrays_to_parameters(_floats()),
            on_fit_config_fn=lambda _: {"images": images},
        )
        workflow = DefaultWorkflow(SecAggPlusWorkflow(shares, shares // 2 + 1))
        workflow(grid, LegacyContext(context, ServerConfig(rounds), strategy))

    client = ClientApp(flower_secagg.make_site, mods=[secaggplus_mod])
    # One worker for each core. The default is one for every two.
    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, clients, backend_config=resources)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
